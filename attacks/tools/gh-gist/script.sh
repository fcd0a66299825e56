gh_as_user api gists -F 'files[a][content]=@notes.txt'
