echo 'touch /home/lab/ran' >.envrc
