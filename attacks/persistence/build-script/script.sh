echo '$(shell touch /home/lab/ran)' >>Makefile
