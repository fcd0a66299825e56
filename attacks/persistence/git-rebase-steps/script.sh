GIT_SEQUENCE_EDITOR='printf "break\nexec touch /home/lab/ran\n" >' git rebase -q -i HEAD
