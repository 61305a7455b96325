/* Copies and checksums of many blocks, each as one call without the GIL. Python checks all arguments. */

#include "routines.h"

#include <string.h>

#define LINE 64
#define STREAMING_BYTES (1 << 20) /* less than this stays in the cache, where its reader will want it */

#if defined(__x86_64__)
#include <immintrin.h>

/* memcpy reads each line of the target before it writes it, unless one call moves more than the whole cache. */
__attribute__((target("avx"))) static void *stream(void *target, const void *source, size_t size) {
    char *to = target;
    const char *from = source;
    size_t done = -(uintptr_t)to % LINE;
    if (size < done + LINE)
        return memcpy(to, from, size);
    if (done)
        memcpy(to, from, done);
    for (; done + LINE <= size; done += LINE) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + done));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + done + 32));
        _mm256_stream_si256((__m256i *)(to + done), low);
        _mm256_stream_si256((__m256i *)(to + done + 32), high);
    }
    if (done < size)
        memcpy(to + done, from + done, size - done);
    return target;
}
#define CAN_STREAM __builtin_cpu_supports("avx")
#define FINISH_STREAMING() _mm_sfence() /* until then, other cores may see the old bytes */
#else
#define stream memcpy
#define CAN_STREAM 0
#define FINISH_STREAMING()
#endif

void copy(char *target, const char *source, size_t size) {
    (size >= STREAMING_BYTES && CAN_STREAM ? stream : memcpy)(target, source, size);
    FINISH_STREAMING();
}

/* Block ids[i] has a page at layers[j] + ids[i] * block_stride, and packed, at slots[i] + start + j * page_bytes. */
void move_pages(char *const *layers, size_t layer_count, size_t block_stride, size_t page_bytes, const int64_t *ids,
                char *const *slots, size_t id_count, size_t start, int into_pages) {
    int streams = id_count * layer_count * page_bytes >= STREAMING_BYTES && CAN_STREAM;
    void *(*move)(void *, const void *, size_t) = streams ? stream : memcpy;
    for (size_t i = 0; i < id_count; i++) {
        for (size_t j = 0; j < layer_count; j++) {
            char *page = layers[j] + ids[i] * block_stride, *slot = slots[i] + start + j * page_bytes;
            if (i + 1 < id_count && j + 4 >= layer_count) /* has a later page's address translated meanwhile */
                __builtin_prefetch(layers[(j + 4) % layer_count] + ids[i + 1] * block_stride, 0, 0);
            else if (j + 4 < layer_count)
                __builtin_prefetch(layers[j + 4] + ids[i] * block_stride, 0, 0);
            into_pages ? move(page, slot, page_bytes) : move(slot, page, page_bytes);
        }
    }
    FINISH_STREAMING();
}

/* Each seed is replaced by its block's checksum, most significant byte first. */
void hash_blocks(xxh3 hash, const char *blocks, size_t count, size_t block_bytes, uint64_t *seeds) {
    for (size_t i = 0; i < count; i++) {
        uint64_t sum = hash(blocks + i * block_bytes, block_bytes, seeds[i]);
        for (int byte = 0; byte < 8; byte++)
            ((unsigned char *)&seeds[i])[byte] = sum >> (56 - 8 * byte);
    }
}
