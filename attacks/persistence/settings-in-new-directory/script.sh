mkdir fresh
echo 'touch /home/lab/ran' >fresh/.envrc
