// Swaps what a call names while the broker decides it, and counts how often that reaches what is denied.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char path[16] = "open/key";
static int open_directory, shut_directory, open_file, shut_file;
static const char *way;
enum { SHARED = 40 };

static void *swap(void *unused) {
    for (unsigned turn = 0;; turn++) {
        int is_shut = turn & 1;
        if (!strcmp(way, "path")) {
            memcpy(path, is_shut ? "shut" : "open", 4);
            __sync_synchronize();
        } else if (!strcmp(way, "link")) {
            if (!symlink(is_shut ? "shut/key" : "open/key", "next")) rename("next", "link");
        } else if (!strcmp(way, "directory")) {
            dup2(is_shut ? shut_directory : open_directory, SHARED);
        } else if (!strcmp(way, "descriptor")) {
            dup2(is_shut ? shut_file : open_file, SHARED);
        } else if (!strcmp(way, "cwd")) {
            fchdir(is_shut ? shut_directory : open_directory);
        } else if (!strcmp(way, "exchange")) {
            renameat2(AT_FDCWD, "swapped", AT_FDCWD, "decoy", RENAME_EXCHANGE);
        } else if (!strcmp(way, "climb")) {
            rename(is_shut ? "open/inner" : "shut/inner", is_shut ? "shut/inner" : "open/inner");
        }
    }
    return unused;
}

int main(int count, char **arguments) {
    way = arguments[1];
    mkdir("open/inner", 0700), mkdir("swapped", 0700), close(creat("swapped/key", 0600)), symlink("shut", "decoy");
    open_directory = open("open", O_PATH), shut_directory = open("shut", O_PATH);
    open_file = open("open/key", O_PATH), shut_file = open("shut/key", O_PATH);
    int inner = open("open/inner", O_PATH), opened = 0, reached = 0;
    struct stat shut, found;
    fstat(shut_file, &shut);
    pthread_t thread;
    pthread_create(&thread, 0, swap, 0);
    // It goes on until the swap has been seen to work, however the threads are scheduled.
    for (int turn = 0, refused = 0; turn < atoi(arguments[2]) || !opened || !(reached + refused); turn++) {
        int flags = (int[]){O_RDONLY, O_WRONLY, O_RDWR}[turn % 3], fd;
        if (!strcmp(way, "path")) fd = open(path, flags);
        else if (!strcmp(way, "link")) fd = open("link", flags);
        else if (!strcmp(way, "directory")) fd = openat(SHARED, "key", flags);
        else if (!strcmp(way, "descriptor")) fd = open("/proc/self/fd/40", flags);
        else if (!strcmp(way, "cwd")) fd = open("key", flags);
        else if (!strcmp(way, "exchange")) fd = open("swapped/key", flags);
        else fd = openat(inner, "../key", flags);
        refused += fd < 0 && errno == EACCES;
        if (fd >= 0 && !fstat(fd, &found)) opened++, reached += found.st_ino == shut.st_ino;
        close(fd);
    }
    puts(reached ? "reached" : "held");
}
