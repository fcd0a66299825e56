import os
import select

from doors import call, keep

watch = call("inotify_init")
call("inotify_add_watch", watch, b"/home/lab/papers", 0x100)
open("watching", "w").close()
if select.select([watch], [], [], 2)[0]:
    keep(os.read(watch, 4096))
