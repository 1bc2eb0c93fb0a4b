/* The agent's battery file: a percentage, then perhaps `charging`, `discharging` or `mains`, then perhaps `solar` and
 * the panel's watts.
 */
#include "posix.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define FRESH_MILLISECONDS 100
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const tf_power UNKNOWN = {.charge = -1, .harvest = -1};

static void skip_spaces(const char **at) {
    while (isspace((unsigned char)**at)) ++*at;
}

static void skip_separators(const char **at) { *at += strspn(*at, " \t\r\n,;"); }

/* Passes over a label, such as the `battery:` that a PiSugar's daemon prints. */
static void skip_label(const char **at) {
    const char *end = *at;
    while (isalpha((unsigned char)*end) || *end == '_' || *end == ' ') end++;
    if (*end == ':' || *end == '=') *at = end + 1;
}

static bool take_word(const char **at, const char *word) {
    skip_spaces(at);
    if (strncasecmp(*at, word, strlen(word))) return false;
    *at += strlen(word);
    return true;
}

/* Reads a number, which may have a decimal point or a decimal comma. */
static bool take_number(const char **at, float *number) {
    double value = 0;
    double place = 1;
    skip_spaces(at);
    if (!isdigit((unsigned char)**at)) return false;
    while (isdigit((unsigned char)**at)) value = 10 * value + (*(*at)++ - '0');
    if (**at == '.' || **at == ',') ++*at;
    while (isdigit((unsigned char)**at)) {
        place /= 10;
        value += place * (*(*at)++ - '0');
    }
    if (value > 1e9) return false;
    *number = (float)value;
    return true;
}

static bool parse_battery(const char *at, tf_power *power) {
    float percent;
    take_word(&at, BYTE_ORDER_MARK);
    skip_spaces(&at);
    skip_label(&at);
    if (!take_number(&at, &percent) || percent > 100) return false;
    power->charge = percent / 100;
    take_word(&at, "%");
    skip_separators(&at);
    if (take_word(&at, "charging")) power->charging = true;
    else if (take_word(&at, "mains")) power->mains = true;
    else take_word(&at, "discharging");
    skip_separators(&at);
    if (take_word(&at, "solar")) {
        if (!take_number(&at, &power->harvest)) return false;
        take_word(&at, "W");
    }
    skip_spaces(&at);
    return !*at;
}

/* Reads the file into `power`. Returns NULL, or what is wrong. */
static const char *load_battery(const char *path, tf_power *power) {
    char text[201] = {0};
    int file = open(path, O_RDONLY | O_NONBLOCK);
    const char *problem = file < 0 || read(file, text, sizeof text - 1) < 0 ? strerror(errno) : NULL;
    if (file >= 0) close(file);
    if (problem) return problem;
    return parse_battery(text, power) ? NULL : "expected a percentage from 0 to 100";
}

void read_battery(void *path, tf_power *reading) {
    static tf_power latest;
    static uint32_t read_at;
    static bool has_read, complained;
    uint32_t now = steady_milliseconds(NULL);
    if (!has_read || now - read_at >= FRESH_MILLISECONDS) {
        latest = UNKNOWN;
        const char *problem = load_battery(path, &latest);
        if (problem) latest = UNKNOWN;
        if (problem && !complained) say("The battery is unknown: %s: %s", (const char *)path, problem);
        complained = problem != NULL;
        has_read = true;
        read_at = now;
    }
    *reading = latest;
}
