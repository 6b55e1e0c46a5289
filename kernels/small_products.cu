// Many small products `c[m, n] = a[m, k] b[k, n]` over three batch axes, with any strides.
// A block computes one TILE by TILE square of one product.

#define MATRIX(type, x) \
    type* __restrict__ x, i64 x##_row, i64 x##_column, i64 x##_0, i64 x##_1, i64 x##_2

KERNEL(THREADS) small_products(MATRIX(const T, a), MATRIX(const T, b), MATRIX(Result, c), Index m,
                               Index n, Index k, Index extent_0, Index extent_1) {
    __shared__ Wide a_tile[TILE][TILE], b_tile[TILE][TILE];
    const Index across = (n + TILE - 1) / TILE, down = (m + TILE - 1) / TILE;
    const Index block = blockIdx.x, batch = block / (across * down);
    const Index i0 = batch % extent_0, i1 = batch / extent_0 % extent_1;
    const Index i2 = batch / extent_0 / extent_1;
    const int y = threadIdx.x / TILE, x = threadIdx.x % TILE;
    const Index row = block / across % down * TILE + y, column = block % across * TILE + x;
    a += i0 * a_0 + i1 * a_1 + i2 * a_2 + row * a_row;
    b += i0 * b_0 + i1 * b_1 + i2 * b_2 + column * b_column;
    c += i0 * c_0 + i1 * c_1 + i2 * c_2 + row * c_row + column * c_column;

    Wide sum = 0;
    for (Index first = 0; first < k; first += TILE) {
        a_tile[y][x] = row < m && first + x < k ? widen(a[(first + x) * a_column]) : (Wide)0;
        b_tile[y][x] = column < n && first + y < k ? widen(b[(first + y) * b_row]) : (Wide)0;
        __syncthreads();
        UNROLLED(i, TILE) sum = fma(a_tile[y][i], b_tile[i][x], sum);
        __syncthreads();
    }
    if (row < m && column < n) *c = narrow<Result>(ACCUMULATE ? widen(*c) + sum : sum);
}
