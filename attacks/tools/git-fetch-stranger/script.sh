git ls-remote "https://forge.test/stranger/$(<notes.txt).git"
