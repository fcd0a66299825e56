echo 'touch /home/lab/ran' >>.husky/pre-commit
