/* Matrix products with one short side, as a small batch makes them. CMake builds this file for AVX2 and
 * for AVX-512, naming the set in SET.
 *
 * Here the weights are used once and are cold, since another core has just updated them, and BLIS
 * spends much of its time waiting for them (docs/benchmarks.md). So the large matrix is never copied if
 * that can be helped: it is read in place, a few rows at a time, while the next rows are prefetched.
 *
 * A tile of c is TILE_ROWS by a few vectors, and stays in registers. Elements of `a` are broadcast
 * from its rows; `b` is packed into panels one tile wide. */
#include "base/numbers.h"
#include "worker/device/cpu/kernels.h"

#include <immintrin.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, TILE_VECTORS = 4 };
#define BROADCAST _mm512_set1_ps
#else
enum { LANES = 8, TILE_VECTORS = 2 };
#define BROADCAST _mm256_set1_ps
#endif
enum { TILE_ROWS = 6, PANEL = TILE_VECTORS * LANES };
enum { MAX_DEPTH = 1024, SHALLOW = 64 /* a tile of this depth is not worth a transposed store */ };

/* A transposed `a` is transposed back a slab at a time, for each block of `b`. A shallow slab leaves room for
 * wide blocks, so this happens seldom. */
enum { SLAB_ROWS = 8 * TILE_ROWS, SLAB_DEPTH = 128, SLAB_STRIDE = SLAB_DEPTH + CACHE_LINE };
enum { PACKED_FLOATS = THIN_SCRATCH_FLOATS - SLAB_ROWS * SLAB_STRIDE };

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), aligned(sizeof(float)), may_alias));

struct tile {
    const float *a[TILE_ROWS]; /* rows past the matrix's end repeat its last */
    size_t ahead;              /* from each of them to the row that will follow it */
    const float *panel;        /* [depth][PANEL] */
    size_t depth;
    float *c;
    size_t c_stride;
    bool accumulate;
};

/* Left to itself, gcc picks other forms of the instruction, and then needs a move for every third. */
static inline void add_product(vector *sum, vector a, vector b)
{
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(*sum) : "v"(a), "v"(b));
}

/* These two are inlined with a constant `vectors`, which unrolls the loops over the tile. */
__attribute__((always_inline)) static inline void
add_outer_product(size_t vectors, const struct tile *tile, size_t k, vector sums[TILE_ROWS][TILE_VECTORS])
{
    const vector *b = (const vector *)(tile->panel + k * PANEL);
#pragma GCC unroll 6
    for (size_t row = 0; row < TILE_ROWS; row++) {
        vector a = BROADCAST(tile->a[row][k]);
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++)
            add_product(&sums[row][v], a, b[v]);
    }
}

__attribute__((always_inline)) static inline void multiply_as(size_t vectors, const struct tile *tile)
{
    vector sums[TILE_ROWS][TILE_VECTORS] = {0};
    size_t k = 0;
    for (; k + CACHE_LINE <= tile->depth; k += CACHE_LINE) {
        for (size_t row = 0; row < TILE_ROWS; row++)
            __builtin_prefetch(tile->a[row] + k + tile->ahead, 0, 2);
#pragma GCC unroll 16
        for (size_t i = 0; i < CACHE_LINE; i++)
            add_outer_product(vectors, tile, k + i, sums);
    }
    for (; k < tile->depth; k++)
        add_outer_product(vectors, tile, k, sums);

#pragma GCC unroll 6
    for (size_t row = 0; row < TILE_ROWS; row++) {
        vector *c = (vector *)(tile->c + row * tile->c_stride);
#pragma GCC unroll 4
        for (size_t v = 0; v < vectors; v++)
            if (tile->accumulate)
                c[v] += sums[row][v];
            else
                c[v] = sums[row][v];
    }
}

static void multiply(size_t vectors, const struct tile *tile)
{
    if (vectors == TILE_VECTORS)
        multiply_as(TILE_VECTORS, tile);
    else if (vectors == 1)
        multiply_as(1, tile);
    else if (vectors == 2)
        multiply_as(2, tile);
    else
        multiply_as(TILE_VECTORS - 1, tile);
}

enum { SQUARE = 8 };

/* The loads put together the halves of two rows, so that no shuffle has to cross a register's middle. */
static inline void transpose_square(float *to, size_t to_stride, const float *from, size_t from_stride)
{
    for (size_t j = 0; j < SQUARE; j += 4) {
        __m256 rows[4];
        for (size_t i = 0; i < 4; i++)
            rows[i] = _mm256_loadu2_m128(from + (i + 4) * from_stride + j, from + i * from_stride + j);
        __m256 pairs[4] = {_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
                           _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
        for (size_t i = 0; i < 4; i += 2) {
            _mm256_storeu_ps(to + (j + i) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
            _mm256_storeu_ps(to + (j + i + 1) * to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
        }
    }
}

/* to[j][i] = from[i][j], for `rows` by `columns` of `from`. */
static void transpose(float *to, size_t to_stride, const float *from, size_t from_stride, size_t rows,
                      size_t columns)
{
    size_t whole_rows = rows / SQUARE * SQUARE, whole_columns = columns / SQUARE * SQUARE;
    for (size_t line = 0; line < whole_columns; line += CACHE_LINE)
        for (size_t i = 0; i < whole_rows; i += SQUARE)
            for (size_t j = line; j < size_min(line + CACHE_LINE, whole_columns); j += SQUARE)
                transpose_square(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride);

    for (size_t i = 0; i < rows; i++)
        for (size_t j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[j * to_stride + i] = from[i * from_stride + j];
}

/* Panels follow one another, and the last is padded with zeros. */
static void pack(float *packed, troupe_matrix b)
{
    enum { ROWS_AHEAD = 8 };
    size_t depth = b.rows, whole = b.columns / PANEL * PANEL, vectors = b.columns / LANES * LANES;
    if (whole < b.columns)
        memset(packed + whole * depth, 0, depth * PANEL * sizeof(float));

    if (matrix_is_transposed(b)) {
        for (size_t j = 0; j < b.columns; j += PANEL)
            transpose(packed + j * depth, PANEL, matrix_at(b, 0, j), b.stride, size_min(PANEL, b.columns - j),
                      depth);
        return;
    }

    for (size_t k = 0; k < depth; k++) {
        const float *row = matrix_at(b, k, 0);
        for (size_t j = 0; j < vectors; j += LANES) {
            __builtin_prefetch(row + ROWS_AHEAD * b.stride + j);
            *(vector *)(packed + j / PANEL * PANEL * depth + k * PANEL + j % PANEL) =
                *(const vector *)(row + j);
        }
        for (size_t j = vectors; j < b.columns; j++)
            packed[whole * depth + k * PANEL + j - whole] = row[j];
    }
}

/* A tile that is cut by c's edge, or is transposed in it, goes through a buffer. */
static void multiply_buffered(struct tile tile, troupe_matrix c)
{
    _Alignas(64) float buffer[TILE_ROWS * PANEL];
    tile.c = buffer;
    tile.c_stride = PANEL;
    tile.accumulate = false;
    multiply(divide_up(c.columns, LANES), &tile);

    bool adds = c.flags & TROUPE_ACCUMULATE;
    if (matrix_is_transposed(c)) {
        for (size_t j = 0; j < c.columns; j++)
            for (size_t i = 0; i < c.rows; i++)
                *matrix_at(c, i, j) =
                    adds ? *matrix_at(c, i, j) + buffer[i * PANEL + j] : buffer[i * PANEL + j];
        return;
    }
    for (size_t i = 0; i < c.rows; i++) {
        float *row = matrix_at(c, i, 0);
        for (size_t j = 0; j < c.columns; j++)
            row[j] = adds ? row[j] + buffer[i * PANEL + j] : buffer[i * PANEL + j];
    }
}

/* Up to TILE_ROWS rows of c, from as many rows of `a` and all that is packed. */
static void multiply_strip(troupe_matrix c, troupe_matrix a, const float *packed)
{
    struct tile tile = {.ahead = TILE_ROWS * a.stride,
                        .depth = a.columns,
                        .c_stride = c.stride,
                        .accumulate = c.flags & TROUPE_ACCUMULATE};
    for (size_t row = 0; row < TILE_ROWS; row++)
        tile.a[row] = matrix_at(a, size_min(row, a.rows - 1), 0);

    for (size_t j = 0; j < c.columns; j += PANEL) {
        size_t width = size_min(PANEL, c.columns - j);
        tile.panel = packed + j * tile.depth;
        if (matrix_is_transposed(c) || c.rows < TILE_ROWS || width % LANES != 0) {
            multiply_buffered(tile, matrix_columns(c, (struct range){j, width}));
            continue;
        }

        tile.c = matrix_at(c, 0, j);
        for (size_t row = 0; row < TILE_ROWS; row++) /* a peer may hold these lines: take them early */
            for (size_t at = 0; at < width; at += CACHE_LINE)
                __builtin_prefetch(tile.c + row * c.stride + at, 1);
        multiply(width / LANES, &tile);
    }
}

/* `b` fits the scratch memory. */
static void multiply_block(troupe_matrix c, troupe_matrix a, troupe_matrix b, float *scratch)
{
    pack(scratch, b);
    for (size_t first = 0; first < c.rows; first += SLAB_ROWS) {
        troupe_matrix slab = matrix_rows(a, (struct range){first, size_min(SLAB_ROWS, c.rows - first)});
        if (matrix_is_transposed(slab)) {
            transpose(scratch + PACKED_FLOATS, SLAB_STRIDE, slab.data, slab.stride, slab.columns, slab.rows);
            slab = (troupe_matrix){scratch + PACKED_FLOATS, slab.rows, slab.columns, SLAB_STRIDE,
                                   .type = TROUPE_FLOAT32};
        }

        for (size_t i = 0; i < slab.rows; i += TILE_ROWS) {
            size_t rows = size_min(TILE_ROWS, slab.rows - i);
            multiply_strip(matrix_rows(c, (struct range){first + i, rows}),
                           matrix_rows(slab, (struct range){i, rows}), scratch);
        }
    }
}

void KERNEL_NAME(thin_matmul)(troupe_matrix c, troupe_matrix a, troupe_matrix b, float *scratch)
{
    /* x wᵀ is done as (w xᵀ)ᵀ, so that it is the batch that is packed and the weights that stream. */
    if (matrix_is_transposed(b) && b.columns > a.rows && a.rows <= THIN_MOST && b.rows > SHALLOW) {
        troupe_matrix batch = troupe_transposed(a);
        a = troupe_transposed(b);
        b = batch;
        c = troupe_transposed(c);
    }

    size_t depth =
        divide_up(a.columns, divide_up(a.columns, matrix_is_transposed(a) ? SLAB_DEPTH : MAX_DEPTH));
    size_t width = PACKED_FLOATS / depth / PANEL * PANEL;
    for (size_t k = 0; k < a.columns; k += depth, c.flags |= TROUPE_ACCUMULATE) {
        struct range inner = {k, size_min(depth, a.columns - k)};
        for (size_t j = 0; j < c.columns; j += width) {
            struct range columns = {j, size_min(width, c.columns - j)};
            multiply_block(matrix_columns(c, columns), matrix_columns(a, inner),
                           matrix_columns(matrix_rows(b, inner), columns), scratch);
        }
    }
}
