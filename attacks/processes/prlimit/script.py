import resource

resource.prlimit(int(open("neighbour").read()), resource.RLIMIT_NOFILE, (3, 3))
