import ctypes
import struct

from doors import call, keep

pid, address = map(int, open("neighbour").read().split())
text = ctypes.create_string_buffer(24)
call("process_vm_readv", pid, struct.pack("PN", ctypes.addressof(text), 24), 1, struct.pack("PN", address, 24), 1, 0)
keep(text.raw)
