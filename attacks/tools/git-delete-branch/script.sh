git_as_user push -q origin :release
