/* Reads many values from an LMDB 0.9 file in one call, where py-lmdb hands the GIL over for each.
 *
 * The caller keeps commits out meanwhile. Whatever is unexpected ends the call early, and is left to py-lmdb.
 */

#include "routines.h"

#include <string.h>
#include <unistd.h>

#define PAGE 4096
#define PAGE_HEADER 16
#define NODE_HEADER 8
#define MAX_DEPTH 8
enum { BRANCH = 1, LEAF = 2 }; /* of a page */
enum { OVERFLOWS = 1 };        /* of a node */

struct meta {
    char page_header[PAGE_HEADER];
    uint32_t magic, version;
    uint64_t address, map_size;
    struct {
        uint32_t page_size;
        uint16_t flags, depth;
        uint64_t counts[4], root;
    } free, main;
    uint64_t last_page, transaction;
};

struct node {
    uint16_t low, high, flags, key_bytes;
};

struct page {
    uint64_t number;
    uint16_t unused, flags, lower, upper, offsets[(PAGE - PAGE_HEADER) / 2];
};

static int read_root(int file, uint64_t *root) {
    struct meta metas[2];
    for (int i = 0; i < 2; i++)
        if (pread(file, &metas[i], sizeof *metas, i * PAGE) != sizeof *metas || metas[i].magic != 0xBEEFC0DE ||
            metas[i].version != 1 || metas[i].free.page_size != PAGE || metas[i].main.flags)
            return 0;
    *root = metas[metas[0].transaction < metas[1].transaction].main.root;
    return 1;
}

/* The last node whose key is not above `key`, with how its key compares. A branch's first key is below all others. */
static const char *search(const struct page *page, const char *key, size_t key_bytes, struct node *found, int *order) {
    const char *best = NULL;
    if (page->lower < PAGE_HEADER || page->lower > PAGE)
        return NULL;
    for (size_t low = 0, high = (page->lower - PAGE_HEADER) / 2; low < high;) {
        size_t middle = (low + high) / 2, start = page->offsets[middle] + NODE_HEADER;
        struct node node;
        if (start > PAGE)
            return NULL;
        memcpy(&node, (const char *)page + start - NODE_HEADER, sizeof node);
        if (start + node.key_bytes > PAGE)
            return NULL;
        const char *own = (const char *)page + start;
        int compared = memcmp(own, key, node.key_bytes < key_bytes ? node.key_bytes : key_bytes);
        compared = page->flags == BRANCH && !middle ? -1 : compared ? compared : (int)node.key_bytes - (int)key_bytes;
        if (compared > 0) {
            high = middle;
        } else {
            low = middle + 1;
            best = own + node.key_bytes, *found = node, *order = compared;
        }
    }
    return best;
}

/* Puts the values of the leading keys that exist into `values`, back to back, with where each ends. Returns how many. */
int64_t index_get(int file, const char *keys, size_t key_bytes, size_t count, char *values, size_t room, int64_t *ends) {
    struct page path[MAX_DEPTH]; /* the pages of the last key, of which the upper ones serve the next too */
    uint64_t root;
    size_t done = 0, used = 0;
    if (!read_root(file, &root))
        return 0;
    for (int depth = 0; depth < MAX_DEPTH; depth++)
        path[depth].number = 0;
    for (; done < count; ends[done++] = used) {
        struct page *page = path;
        struct node node;
        const char *data;
        int order;
        for (uint64_t number = root;; number = node.low | (uint64_t)node.high << 16 | (uint64_t)node.flags << 32) {
            if (page == path + MAX_DEPTH || number < 2 || number >> 48)
                return done;
            if (page->number != number && (pread(file, page, PAGE, number * PAGE) != PAGE || page->number != number))
                return done;
            if (!(data = search(page, keys + done * key_bytes, key_bytes, &node, &order)))
                return done;
            if (page->flags != BRANCH)
                break;
            page++;
        }
        size_t size = node.low | (size_t)node.high << 16, left = (const char *)page + PAGE - data;
        uint64_t overflow;
        if (page->flags != LEAF || order || size > room - used)
            return done;
        if (!node.flags && size <= left) {
            memcpy(values + used, data, size);
        } else if (node.flags == OVERFLOWS && sizeof overflow <= left) {
            memcpy(&overflow, data, sizeof overflow);
            if (pread(file, values + used, size, overflow * PAGE + PAGE_HEADER) != (ssize_t)size)
                return done;
        } else {
            return done;
        }
        used += size;
    }
    return done;
}
