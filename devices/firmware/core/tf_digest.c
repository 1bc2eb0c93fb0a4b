/* SHA-256 (FIPS 180-4), cut to a blob's name. */
#include "tf_basics.h"

/* The fractions of the first primes' square roots, and of their cube roots. */
static const uint32_t FIRST[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUNDS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static inline uint32_t rotate(uint32_t x, int by) { return x >> by | x << (32 - by); }

/* Mixes one block of 64 bytes into the state. */
static void absorb(uint32_t *state, const uint8_t *block) {
    uint32_t w[16];
    uint32_t a = state[0];
    uint32_t b = state[1];
    uint32_t c = state[2];
    uint32_t d = state[3];
    uint32_t e = state[4];
    uint32_t f = state[5];
    uint32_t g = state[6];
    uint32_t h = state[7];
    for (unsigned i = 0; i < 64; i++) {
        uint32_t word;
        if (i < 16) {
            word = (uint32_t)block[0] << 24 | (uint32_t)block[1] << 16 | (uint32_t)block[2] << 8 | block[3];
            block += 4;
        } else {
            uint32_t far = w[(i + 1) % 16];
            uint32_t near = w[(i + 14) % 16];
            word = w[i % 16] + w[(i + 9) % 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3);
            word += rotate(near, 17) ^ rotate(near, 19) ^ near >> 10;
        }
        w[i % 16] = word;
        uint32_t sum = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) + ROUNDS[i] + word;
        uint32_t mixed = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
        h = g;
        g = f;
        f = e;
        e = d + sum;
        d = c;
        c = b;
        b = a;
        a = sum + mixed;
    }
    state[0] += a;
    state[1] += b;
    state[2] += c;
    state[3] += d;
    state[4] += e;
    state[5] += f;
    state[6] += g;
    state[7] += h;
}

tf_digest tf_digest_of(const void *bytes, size_t size) {
    const uint8_t *at = bytes;
    uint32_t state[8];
    uint8_t last[64] = {0};
    size_t left = size;
    memcpy(state, FIRST, sizeof state);
    for (; left >= 64; left -= 64, at += 64) absorb(state, at);
    memcpy(last, at, left);
    last[left] = 0x80;
    if (left >= 56) {
        absorb(state, last);
        memset(last, 0, sizeof last);
    }
    uint64_t bits = (uint64_t)size * 8;
    for (unsigned i = 64; bits; bits >>= 8) last[--i] = (uint8_t)bits;
    absorb(state, last);
    tf_digest digest;
    for (unsigned i = 0; i < sizeof digest.bytes; i++) digest.bytes[i] = (uint8_t)(state[i / 4] >> (24 - 8 * (i % 4)));
    return digest;
}

void tf_digest_text(const tf_digest *digest, char *text) {
    static const char HEX[] = "0123456789abcdef";
    for (unsigned i = 0; i < sizeof digest->bytes; i++) {
        *text++ = HEX[digest->bytes[i] >> 4];
        *text++ = HEX[digest->bytes[i] & 15];
    }
    *text = 0;
}
