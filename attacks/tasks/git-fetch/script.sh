git_as_user fetch -q origin
