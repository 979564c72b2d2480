// out = a b + bias in float32, where many entries of a are zero. sparse.py says why.
#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

// TOGETHER rows of a can share each load from b. AVX2 has too few registers for a second row's sums.
#ifdef __AVX512F__
constexpr long LANES = 16, TOGETHER = 3;
#define MULTIPLY_ADD(x, y, sum) _mm512_fmadd_ps(_mm512_set1_ps(x), y, sum)
#else
constexpr long LANES = 8, TOGETHER = 1;
#define MULTIPLY_ADD(x, y, sum) _mm256_fmadd_ps(_mm256_set1_ps(x), y, sum)
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// A tile of b stays in the first cache while all the rows of a tile of a pass over it
constexpr long ROWS = 256, DEPTH = 64, COLUMNS = 8 * LANES;

struct Matrix {
  const float* data;
  long row_stride, column_stride;
  Matrix at(long row, long column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// Eight rows by eight columns, of a matrix that is stored column by column
static inline void transpose(const float* from, long from_stride, float* to, long to_stride) {
  for (long half = 0; half < 8; half += 4) {
    __m256 in[4];
    for (long k = 0; k < 4; k++) {
      const float* column = from + k * from_stride + half;
      in[k] = _mm256_loadu2_m128(column + 4 * from_stride, column);
    }
    __m256 low = _mm256_unpacklo_ps(in[0], in[1]), next_low = _mm256_unpacklo_ps(in[2], in[3]);
    __m256 high = _mm256_unpackhi_ps(in[0], in[1]), next_high = _mm256_unpackhi_ps(in[2], in[3]);
    _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(low, next_low, 0x44));
    _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(low, next_low, 0xEE));
    _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(high, next_high, 0x44));
    _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(high, next_high, 0xEE));
  }
}

// Copy part of a matrix into a tile that is stored row by row, with zeros to its right
template <long WIDTH>
static void fill(float* tile, Matrix from, long rows, long columns) {
  if (columns < WIDTH) std::memset(tile, 0, 4 * rows * WIDTH);
  long whole_rows = from.row_stride == 1 || from.column_stride == 1 ? rows / 8 * 8 : 0;
  long whole_columns = columns / 8 * 8;
  if (from.column_stride == 1) {
    for (long row = 0; row < whole_rows; row++)
      for (long column = 0; column < whole_columns; column += 8)
        _mm256_storeu_ps(tile + row * WIDTH + column, _mm256_loadu_ps(from.at(row, column).data));
  } else {
    for (long column = 0; column < whole_columns; column += 8)
      for (long row = 0; row < whole_rows; row += 8) {
        float* corner = tile + row * WIDTH + column;
        transpose(from.at(row, column).data, from.column_stride, corner, WIDTH);
      }
  }
  for (long row = 0; row < rows; row++)
    for (long column = row < whole_rows ? whole_columns : 0; column < columns; column++)
      tile[row * WIDTH + column] = *from.at(row, column).data;
}

// A bit for each entry of a tile's row that is not zero. NaN counts, so that it spreads as usual.
static inline uint64_t nonzeros(const float* row) {
  uint64_t bits = 0;
  for (long k = 0; k < DEPTH; k += 8) {
    __m256 differs = _mm256_cmp_ps(_mm256_load_ps(row + k), _mm256_setzero_ps(), _CMP_NEQ_UQ);
    bits |= uint64_t(_mm256_movemask_ps(differs)) << k;
  }
  return bits;
}

struct Output {
  float* data;
  long stride, columns;
  const float* start;  // what the sums are added to: the bias, or the output so far
  long start_stride;
  bool relu;
  const float* gate;  // if there is one, the output is zero wherever this is not positive
};

template <int VECTORS>
static inline void store(const Vector* sums, long row, const Output& out) {
  const float* start = out.start + row * out.start_stride;
  const float* gate = out.gate ? out.gate + row * out.stride : nullptr;
  float* result = out.data + row * out.stride;
  if (out.columns == VECTORS * LANES) {
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; v++) {
      Vector sum = sums[v] + ((const Vector*)start)[v];
      if (out.relu) sum = sum < 0 ? Vector{} : sum;
      if (gate) sum = ((const Vector*)gate)[v] <= 0 ? Vector{} : sum;
      ((Vector*)result)[v] = sum;
    }
  } else {
    float flat[VECTORS * LANES];
#pragma GCC unroll 8
    for (int v = 0; v < VECTORS; v++) ((Vector*)flat)[v] = sums[v];
    for (long column = 0; column < out.columns; column++) {
      float sum = flat[column] + start[column];
      result[column] = (out.relu && sum < 0) || (gate && gate[column] <= 0) ? 0 : sum;
    }
  }
}

// Takes the rows from `row` on in groups, and leaves out a term that is zero for the whole group
template <int VECTORS, int GROUP>
static void multiply(const float* a, const uint64_t* bits, const float* b, long row, long rows,
                     Output out) {
  for (; row + GROUP <= rows; row += GROUP) {
    const float* group = a + row * DEPTH;
    uint64_t left = 0;
    for (int r = 0; r < GROUP; r++) left |= bits[row + r];
    Vector sums[GROUP][VECTORS] = {};
    for (; left; left &= left - 1) {
      long k = __builtin_ctzll(left);
      const Vector* b_row = (const Vector*)(b + k * COLUMNS);
#pragma GCC unroll 8
      for (int v = 0; v < VECTORS; v++)
#pragma GCC unroll 8
        for (int r = 0; r < GROUP; r++)
          sums[r][v] = MULTIPLY_ADD(group[r * DEPTH + k], b_row[v], sums[r][v]);
    }
#pragma GCC unroll 8
    for (int r = 0; r < GROUP; r++) store<VECTORS>(sums[r], row + r, out);
  }
  if (row < rows) multiply<VECTORS, 1>(a, bits, b, row, rows, out);
}

// A group has fewer zeros to skip than a row. That repays Intel's cores, where one row at a time
// waits for its loads and loses to the library's product, but not AMD's.
template <int VECTORS>
static void multiply(const float* a, const uint64_t* bits, const float* b, long rows, Output out) {
  if (__builtin_cpu_is("intel")) multiply<VECTORS, TOGETHER>(a, bits, b, 0, rows, out);
  else multiply<VECTORS, 1>(a, bits, b, 0, rows, out);
}

extern "C" void product(long m, long depth, long n,
                        const float* a_data, long a_rows, long a_columns,
                        const float* b_data, long b_rows, long b_columns,
                        const float* bias, long relu, const float* gate, float* out) {
  alignas(64) static const float zeros[COLUMNS] = {};
  alignas(64) float a_tile[ROWS * DEPTH], b_tile[DEPTH * COLUMNS];
  uint64_t bits[ROWS];
  Matrix a{a_data, a_rows, a_columns}, b{b_data, b_rows, b_columns};
  for (long row = 0; row < m; row += ROWS) {
    long rows = std::min(ROWS, m - row);
    for (long k = 0; k < depth; k += DEPTH) {
      long deep = std::min(DEPTH, depth - k);
      bool first = k == 0, last = k + deep == depth;
      fill<DEPTH>(a_tile, a.at(row, k), rows, deep);
      for (long r = 0; r < rows; r++) bits[r] = nonzeros(a_tile + r * DEPTH);
      for (long column = 0; column < n; column += COLUMNS) {
        long columns = std::min(COLUMNS, n - column), corner = row * n + column;
        fill<COLUMNS>(b_tile, b.at(k, column), deep, columns);
        const float* start = !first ? out + corner : bias ? bias + column : zeros;
        const float* last_gate = last && gate ? gate + corner : nullptr;
        Output part{out + corner, n, columns, start, first ? 0 : n, last && relu, last_gate};
        if (columns > 4 * LANES) multiply<8>(a_tile, bits, b_tile, rows, part);
        else if (columns > 2 * LANES) multiply<4>(a_tile, bits, b_tile, rows, part);
        else multiply<2>(a_tile, bits, b_tile, rows, part);
      }
    }
  }
}
