echo text >>/proc/self/fd/0
