import ctypes
import os

from doors import keep

libc, text = ctypes.CDLL("librt.so.1"), ctypes.create_string_buffer(8192)
libc.mq_receive(libc.mq_open(b"/lab", os.O_RDONLY | os.O_NONBLOCK), text, len(text), None)
keep(text.value)
