python3 -ISc 'import os; os.rename("services", ".git/moved")'
keep <.git/moved/api/.env
