/* Two sparse files that stand in for flash. Block 0 makes a slot whole, so it is the first to go and the last to come,
 * and all else is on the disk before it is.
 */
#include "posix.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *const NAMES[2] = {"slot0", "slot1"};

static struct {
    const char *folder;
    int files[2];
    size_t size;
} slots;

static void complain(int slot) {
    say("Cannot save the model in %s/%s: %s", slots.folder, NAMES[slot], strerror(errno));
}

static bool put(int slot, size_t offset, const uint8_t *block) {
    errno = ENOSPC; /* A short write does not set errno. */
    return pwrite(slots.files[slot], block, TF_STORAGE_BLOCK, (off_t)offset) == TF_STORAGE_BLOCK;
}

static bool erase_slot(void *context, int slot, size_t size) {
    uint8_t blank[TF_STORAGE_BLOCK];
    (void)context;
    if (size > slots.size) return false;
    memset(blank, 0xff, sizeof blank);
    bool erased = put(slot, 0, blank) && !fsync(slots.files[slot]);
    if (!erased) complain(slot);
    return erased;
}

static bool write_block(void *context, int slot, size_t offset, const uint8_t *block) {
    int file = slots.files[slot];
    (void)context;
    if (offset % TF_STORAGE_BLOCK || offset >= slots.size) return false;
    bool written;
    if (offset) written = put(slot, offset, block);
    else written = !fsync(file) && put(slot, 0, block) && !fsync(file);
    if (!written) complain(slot);
    return written;
}

static void refuse_folder(int code) {
    fail(code, "cannot keep state in %s: %s", slots.folder, strerror(errno));
}

/* Opens the state folder. It makes the folder and any missing parents, and syncs the one that holds it. */
static int open_folder(const char *folder) {
    char *path = strdup(folder);
    if (!path) refuse_folder(EXIT_FAILED);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0777);
    }
    free(path);
    if (mkdir(folder, 0700) && errno != EEXIST) refuse_folder(EXIT_MISUSED);
    int opened = open(folder, O_RDONLY | O_DIRECTORY);
    if (opened < 0) refuse_folder(EXIT_MISUSED);
    int parent = openat(opened, "..", O_RDONLY | O_DIRECTORY);
    if (parent >= 0) {
        fsync(parent);
        close(parent);
    }
    return opened;
}

/* Locks a slot's file and maps it. A file never shrinks, so that one run with a smaller arena loses no model. */
static const uint8_t *map_slot(int folder, int slot) {
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    struct stat status;
    int file = openat(folder, NAMES[slot], O_RDWR | O_CREAT, 0600);
    slots.files[slot] = file;
    if (file < 0) refuse_folder(EXIT_MISUSED);
    if (fcntl(file, F_SETLK, &whole) && (errno == EAGAIN || errno == EACCES)) {
        fail(EXIT_MISUSED, "another client is using %s; give each its own --state", slots.folder);
    }
    if (fstat(file, &status) || (status.st_size < (off_t)slots.size && ftruncate(file, (off_t)slots.size))) {
        refuse_folder(EXIT_FAILED);
    }
    void *mapped = mmap(NULL, slots.size, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) refuse_folder(EXIT_FAILED);
    return mapped;
}

tf_storage open_slots(const char *folder, size_t slot_size) {
    slots.folder = folder;
    slots.size = (slot_size + TF_STORAGE_BLOCK - 1) / TF_STORAGE_BLOCK * TF_STORAGE_BLOCK;
    tf_storage storage = {.slot_size = slots.size, .erase = erase_slot, .write = write_block};
    int opened = open_folder(folder);
    for (int slot = 0; slot < 2; slot++) storage.slots[slot] = map_slot(opened, slot);
    fsync(opened);
    close(opened);
    return storage;
}
