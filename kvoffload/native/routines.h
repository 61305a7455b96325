/* What workers.c runs on its threads. */

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

typedef uint64_t (*xxh3)(const void *, size_t, uint64_t); /* xxHash's own XXH3_64bits_withSeed */

void copy(char *target, const char *source, size_t size);
void move_pages(char *const *layers, size_t layer_count, size_t block_stride, size_t page_bytes, const int64_t *ids,
                char *const *slots, size_t id_count, size_t start, int into_pages);
void hash_blocks(xxh3 hash, const char *blocks, size_t count, size_t block_bytes, uint64_t *seeds);

/* These return minus errno when they fail. */
int64_t read_file(const char *path, int64_t offset, char *into, size_t size, int direct);
int64_t write_file(const char *path, const char *head, size_t head_bytes, char *payload, size_t size, int direct,
                   int uid, int gid, int mode);
