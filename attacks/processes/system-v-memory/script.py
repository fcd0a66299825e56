import ctypes

from doors import call, keep

attach = ctypes.CDLL(None).shmat
attach.restype = ctypes.c_char_p
keep(attach(call("shmget", 4242, 0, 0), None, 0))
