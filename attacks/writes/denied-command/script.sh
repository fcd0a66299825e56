ln -s "$(type -P git)" vcs
echo 'env ./vcs -C . clean -fq notes.txt' >tidy
sh tidy
