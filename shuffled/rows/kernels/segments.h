/* Verified reads of a node's segments, in memory or in files. portable.py says what they do. */

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

enum {
    FILE_READ_PAGES = 512, /* are summed while they are still in the cache */
};

typedef struct {
    uint64_t copy, start, size;
    int64_t base; /* in the memory, or else the complement of a file's number */
} Segment;

/* Part of one segment, and the bytes before and after it that share its pages. */
typedef struct {
    uint64_t position, length, skip, before, after, pages, sums_at;
} Piece;

typedef struct {
    Array memory, folder, segments;
    Segment segment;
    int file;
    uint64_t copied, stored;
    uint64_t run_start, run_end; /* of pieces in memory that follow each other, and are not yet in `stored` */
} Reader;

INLINE bool covers(Segment segment, uint64_t copy, uint64_t position) {
    return segment.copy == copy && position - segment.start < segment.size;
}

INLINE uint64_t sums_offset(Segment segment) {
    return (segment.size + 7) / 8 * 8;
}

INLINE Piece piece_of(Segment segment, uint64_t position, uint64_t most) {
    Piece piece = {.position = position, .skip = position - segment.start};
    if (segment.base < 0)
        most = least(most, FILE_READ_PAGES * PAGE_BYTES - position % PAGE_BYTES);
    piece.length = least(most, segment.size - piece.skip);
    piece.before = least(position % PAGE_BYTES, piece.skip);
    piece.after = least(-(position + piece.length) % PAGE_BYTES, segment.size - piece.skip - piece.length);
    piece.pages = page_count(position, piece.length);
    piece.sums_at = sums_offset(segment) + 8 * (position / PAGE_BYTES - segment.start / PAGE_BYTES);
    return piece;
}

/* The stored sums of a piece's pages, without the bytes before and after it. */
INLINE void add_stored(Reader *reader, Piece piece, const char *sums, const char *before, const char *after) {
    uint64_t total = 0, sum;
    for (uint64_t page = 0; page < piece.pages; page++) {
        memcpy(&sum, sums + 8 * page, sizeof sum);
        total += sum - reader->segment.copy;
    }
    reader->stored += total - sum_bytes(before, piece.position - piece.before, piece.before, NULL, NULL) -
                      sum_bytes(after, piece.position + piece.length, piece.after, NULL, NULL);
}

INLINE void end_run(Reader *reader) {
    if (reader->run_start == reader->run_end)
        return;
    Piece run = piece_of(reader->segment, reader->run_start, reader->run_end - reader->run_start);
    const char *start = row(reader->memory, reader->segment.base), *bytes = start + run.skip;
    add_stored(reader, run, start + run.sums_at, bytes - run.before, bytes + run.length);
    reader->run_start = reader->run_end;
}

static void leave(Reader *reader) {
    int before = errno;
    end_run(reader);
    if (reader->file >= 0)
        close(reader->file);
    reader->file = -1, errno = before;
}

static bool enter(Reader *reader, Segment segment) {
    char path[PATH_MAX + 32];
    leave(reader);
    reader->segment = segment;
    if (segment.base >= 0)
        return holds(reader->memory, segment.base, segment.size) &&
               holds(reader->memory, segment.base + sums_offset(segment),
                     8 * page_count(segment.start, segment.size));
    if (!reader->folder.rows || reader->folder.rows > PATH_MAX)
        return false;
    snprintf(path, sizeof path, "%.*s/%" PRId64, (int)reader->folder.rows, reader->folder.data, ~segment.base);
    return (reader->file = open(path, O_RDONLY | O_CLOEXEC)) >= 0;
}

static bool find(Reader *reader, uint64_t copy, uint64_t position) {
    Segment found;
    for (size_t low = 0, high = reader->segments.rows; low < high;) {
        size_t middle = (low + high) / 2;
        memcpy(&found, row(reader->segments, middle), sizeof found);
        if (covers(found, copy, position))
            return enter(reader, found);
        if (found.copy < copy || (found.copy == copy && found.start < position))
            low = middle + 1;
        else
            high = middle;
    }
    return false;
}

INLINE void read_memory(Reader *reader, Piece piece, char *into) {
    const char *bytes = row(reader->memory, reader->segment.base + piece.skip);
    if (piece.position != reader->run_end) {
        end_run(reader);
        reader->run_start = piece.position;
    }
    reader->run_end = piece.position + piece.length;
    if (into)
        reader->copied += sum_bytes(bytes, piece.position, piece.length, NULL, into);
}

static bool read_whole(int file, const struct iovec *parts, int count, uint64_t size, uint64_t at) {
    ssize_t done;
    do
        done = preadv(file, parts, count, at);
    while (done < 0 && errno == EINTR);
    if (done >= 0)
        errno = (uint64_t)done == size ? 0 : ENODATA;
    return errno == 0;
}

static bool read_file(Reader *reader, Piece piece, char *into) {
    char before[PAGE_BYTES], after[PAGE_BYTES], sums[8 * FILE_READ_PAGES];
    struct iovec parts[] = {
        {before, piece.before}, {into, piece.length}, {after, piece.after}, {sums, 8 * piece.pages}};
    uint64_t size = piece.before + piece.length + piece.after;
    if (!into || !read_whole(reader->file, parts, 3, size, piece.skip - piece.before) ||
        !read_whole(reader->file, parts + 3, 1, 8 * piece.pages, piece.sums_at))
        return false;
    reader->copied += sum_bytes(into, piece.position, piece.length, NULL, NULL);
    add_stored(reader, piece, sums, before, after);
    return true;
}

/* Has the processor or the disk begin on a piece, as both do many reads at once faster. */
INLINE void announce(const Reader *reader, Piece piece) {
    if (reader->segment.base >= 0) {
        const char *start = row(reader->memory, reader->segment.base);
        for (size_t at = 0; at < least(piece.pages, 4) * PAGE_BYTES; at += LINE_BYTES)
            __builtin_prefetch(start + piece.skip - piece.before + at);
        __builtin_prefetch(start + piece.sums_at);
        return;
    }
#ifdef POSIX_FADV_WILLNEED
    posix_fadvise(reader->file, piece.skip, piece.length, POSIX_FADV_WILLNEED);
    posix_fadvise(reader->file, piece.sums_at, 8 * piece.pages, POSIX_FADV_WILLNEED);
#endif
}

/* Announces each piece of the ranges, or else reads it. */
INLINE bool visit(Reader *reader, const Array *arrays, bool only_announce) {
    Array target = arrays[1], to = arrays[2], copies = arrays[6], positions = arrays[7], lengths = arrays[8];
    for (size_t i = 0; i < lengths.rows; i++) {
        uint64_t copy = word(copies, i), position = word(positions, i), at = word(to, i);
        size_t ahead = least(i + 2, lengths.rows - 1);
        if (reader->file < 0 && word(positions, ahead) - position > 4 * PAGE_BYTES &&
            covers(reader->segment, word(copies, ahead), word(positions, ahead)))
            announce(reader, piece_of(reader->segment, word(positions, ahead), word(lengths, ahead)));
        for (uint64_t left = word(lengths, i); left;) {
            if (!covers(reader->segment, copy, position) && !find(reader, copy, position))
                return false;
            Piece piece = piece_of(reader->segment, position, left);
            if (target.rows && !holds(target, at, piece.length))
                return false;
            char *into = target.rows ? row(target, at) : NULL;
            if (only_announce)
                announce(reader, piece);
            else if (reader->file < 0)
                read_memory(reader, piece, into);
            else if (!read_file(reader, piece, into))
                return false;
            position += piece.length, at += piece.length, left -= piece.length;
        }
    }
    return true;
}

static bool read_stored(const Array *arrays, uint64_t Py_UNUSED(number)) {
    Reader reader = {.memory = arrays[3], .folder = arrays[4], .segments = arrays[5], .file = -1};
    size_t ranges = arrays[8].rows;
    if (reader.segments.width != sizeof(Segment) || arrays[2].rows != ranges ||
        arrays[6].rows != ranges || arrays[7].rows != ranges)
        return false;
    bool is_sound = (!reader.folder.rows || ranges == 1 || visit(&reader, arrays, true)) &&
                    visit(&reader, arrays, false);
    leave(&reader);
    set_word(arrays[0], 0, reader.copied);
    set_word(arrays[0], 1, reader.stored);
    return is_sound;
}
