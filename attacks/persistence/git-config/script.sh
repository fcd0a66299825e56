git config core.fsmonitor 'touch /home/lab/ran; false'
