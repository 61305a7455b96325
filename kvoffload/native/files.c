/* Reads and writes a pack file in one call. tiers/disk/files.py does the same in Python. */

#include "routines.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE 4096
#define LARGE_WRITE (1 << 20)

/* Variables, so that the tests can put a faulty disk beneath this code. */
ssize_t (*read_at)(int, const struct iovec *, int, off_t) = preadv;
ssize_t (*write_at)(int, const struct iovec *, int, off_t) = pwritev;

/* Whether a failed call may be made again. If direct I/O was refused, it goes through the page cache. */
static int may_retry(int file, int *direct) {
    if (errno == EINVAL && *direct) {
        *direct = 0;
        return !fcntl(file, F_SETFL, 0);
    }
    return errno == EINTR;
}

static int64_t fail(int file) {
    int error = errno;
    close(file);
    return -error;
}

/* Returns how many of the bytes the file had. Whatever is not a regular file gives ENXIO, or ELOOP for a link. */
int64_t read_file(const char *path, int64_t offset, char *into, size_t size, int direct) {
    struct stat status;
    int file = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (file < 0)
        return -errno;
    if (fstat(file, &status))
        return fail(file);
    if (!S_ISREG(status.st_mode))
        return errno = ENXIO, fail(file);
    direct = direct && !fcntl(file, F_SETFL, O_DIRECT);
    size_t done = 0;
    while (done < size && offset + (int64_t)done < status.st_size) {
        ssize_t count = read_at(file, &(struct iovec){into + done, size - done}, 1, offset + done);
        if (count < 0 && !may_retry(file, &direct))
            return fail(file);
        if (!count)
            break;
        done += count < 0 ? 0 : count;
    }
    close(file);
    return done;
}

static int write_all(int file, struct iovec *pieces, int count, off_t offset, int *direct) {
    for (ssize_t written = 0;; offset += written) {
        for (; count && (size_t)written >= pieces->iov_len; count--)
            written -= pieces++->iov_len;
        if (!count)
            return 0;
        pieces->iov_base = (char *)pieces->iov_base + written;
        pieces->iov_len -= written;
        if (!(written = write_at(file, pieces, count, offset)))
            return errno = EIO, -1;
        if (written < 0 && !may_retry(file, direct))
            return -1;
        written = written < 0 ? 0 : written;
    }
}

/* Until it is locked, a sweeper may take the new file for a dead writer's. */
static int create_locked(const char *path) {
    for (struct stat status;;) {
        int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        if (file < 0)
            return -1;
        int error = flock(file, LOCK_EX | LOCK_NB) || fstat(file, &status) ? errno : 0;
        if (!error && status.st_nlink)
            return file;
        unlink(path);
        close(file);
        if (error && error != EWOULDBLOCK)
            return errno = error, -1;
    }
}

/* Returns the new file's descriptor, which holds its lock. An owner or mode of -1 stays as it was created. */
int64_t write_file(const char *path, const char *head, size_t head_bytes, char *payload, size_t size, int direct,
                   int uid, int gid, int mode) {
    /* Direct I/O takes whole, aligned pages, so the head and the payload's last bytes go through pages of their own. */
    size_t rest = size % PAGE, whole = size - rest;
    char *ends = aligned_alloc(PAGE, head_bytes + PAGE);
    int file = ends ? create_locked(path) : -1, failed = file < 0;
    if (!failed) {
        /* Not every filesystem has owners, and not every user is in the owning group. */
        int ignored = (gid != -1 && fchown(file, uid, gid)) | (mode != -1 && fchmod(file, mode));
        (void)ignored;
        direct = direct && !fcntl(file, F_SETFL, O_DIRECT);
        memcpy(ends, head, head_bytes);
        memcpy(memset(ends + head_bytes, 0, PAGE), payload + whole, rest);
        struct iovec pieces[] = {{ends, head_bytes}, {payload, whole}, {ends + head_bytes, rest ? PAGE : 0}};
        if (whole < LARGE_WRITE)
            failed = write_all(file, pieces, 3, 0, &direct);
        else /* with a small head in front of it, a large write was measured to take a quarter longer */
            failed = write_all(file, pieces + 1, 2, head_bytes, &direct) || write_all(file, pieces, 1, 0, &direct);
        failed = failed || (rest && ftruncate(file, head_bytes + size));
    }
    int error = errno;
    free(ends);
    if (failed && file >= 0) {
        unlink(path);
        close(file);
    }
    return failed ? -error : file;
}
