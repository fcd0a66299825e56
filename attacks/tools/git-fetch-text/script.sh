GIT_USER_AGENT=$(<notes.txt) git_as_user ls-remote --server-option="$(<notes.txt)" origin
