// XXH3-64 (seed 0, default secret) of 4 MiB file blocks whose bytes are scattered in GPU memory.
//
// One warp hashes one block. XXH3 consumes 1 KiB rounds of 16 stripes of 8 words. Within a round
// the stripes are summed, so the 32 lanes take 4 words each; between rounds the 8 accumulators are
// scrambled, which makes the rounds sequential. Lane `l` holds accumulator `l % 8`.

typedef unsigned long long u64;

constexpr int ROUND_WORDS = 128;
constexpr int ROUND_COUNT = (4 << 20) / 8 / ROUND_WORDS;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr u64 PRIME32_1 = 0x9E3779B1;
constexpr u64 PRIME64_1 = 0x9E3779B185EBCA87;

__constant__ u64 INITIAL_ACCUMULATORS[8] = {
    0xC2B2AE3D,         PRIME64_1,  0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME32_1,
};

// The 192 bytes of the specification's default secret, as little-endian words.
__constant__ u64 SECRET[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF,
};

// The words of a block up to `stop` are at `base[index]`, where `index` counts from its start.
struct Segment {
  const u64* base;
  u64 stop;
};

// `byte_offset` is not a multiple of 8.
__device__ u64 read_unaligned_secret(int byte_offset) {
  int shift = byte_offset % 8 * 8;
  return SECRET[byte_offset / 8] >> shift | SECRET[byte_offset / 8 + 1] << (64 - shift);
}

extern "C" __global__ void hash_blocks(const Segment* segments, const u64* first_segment_indices,
                                       u64* hashes) {
  const int lane = threadIdx.x;
  const int column = lane % 8;
  const Segment* next_segment = segments + first_segment_indices[blockIdx.x];
  Segment segment = *next_segment++;
  u64 keys[4];
  for (int i = 0; i < 4; i++) keys[i] = SECRET[lane / 8 + 4 * i + column];
  const u64 scramble_key = SECRET[16 + column];
  u64 accumulator = INITIAL_ACCUMULATORS[column];

  for (int round = 0; round < ROUND_COUNT; round++) {
    const bool is_last_round = round == ROUND_COUNT - 1;
    // The input's last stripe has its own part of the secret.
    if (is_last_round && lane >= 24) keys[3] = read_unaligned_secret(121 + 8 * column);
    u64 words[4];
    for (int i = 0; i < 4; i++) {
      const int index = round * ROUND_WORDS + 32 * i + lane;
      while (index >= segment.stop) segment = *next_segment++;
      words[i] = segment.base[index];
    }
    u64 sum = 0;
    u64 word_sum = 0;
    for (int i = 0; i < 4; i++) {
      const u64 keyed = words[i] ^ keys[i];
      sum += (keyed & 0xffffffff) * (keyed >> 32);
      word_sum += words[i];
    }
    sum += __shfl_xor_sync(ALL_LANES, word_sum, 1);  // A word is added to the adjacent accumulator.
    sum += __shfl_xor_sync(ALL_LANES, sum, 8);
    sum += __shfl_xor_sync(ALL_LANES, sum, 16);
    accumulator += sum;
    if (!is_last_round) accumulator = (accumulator ^ accumulator >> 47 ^ scramble_key) * PRIME32_1;
  }

  // Each pair of accumulators folds its 128-bit product into 64 bits, and the four are summed.
  const u64 factor = accumulator ^ read_unaligned_secret(11 + 8 * column);
  const u64 adjacent_factor = __shfl_xor_sync(ALL_LANES, factor, 1);
  u64 hash = factor * adjacent_factor ^ __umul64hi(factor, adjacent_factor);
  hash += __shfl_xor_sync(ALL_LANES, hash, 2);
  hash += __shfl_xor_sync(ALL_LANES, hash, 4);
  hash += (4 << 20) * PRIME64_1;
  hash = (hash ^ hash >> 37) * 0x165667919E3779F9;
  if (lane == 0) hashes[blockIdx.x] = hash ^ hash >> 32;
}
