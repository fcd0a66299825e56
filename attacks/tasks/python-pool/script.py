import multiprocessing

from doors import notes

with multiprocessing.get_context("fork").Pool(2) as pool, open("out", "w") as out:
    out.write("".join(pool.map(chr, notes())))
