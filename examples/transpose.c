// A matrix transpose in tiles, which op/transpose.yaml names. ROWS and COLS are the tile's sides.
// With DOWN the inner loop writes neighbouring elements, and without it that loop reads them.
#include <stdint.h>

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

void transpose(const OPSWEEP_DTYPE* restrict x, OPSWEEP_DTYPE* restrict out, int64_t rows, int64_t cols) {
#pragma omp parallel for collapse(2)
    for (int64_t top = 0; top < rows; top += ROWS) {
        for (int64_t left = 0; left < cols; left += COLS) {
            const int64_t bottom = least(top + ROWS, rows), right = least(left + COLS, cols);
#if DOWN
            for (int64_t col = left; col < right; col++)
                for (int64_t row = top; row < bottom; row++) out[col * rows + row] = x[row * cols + col];
#else
            for (int64_t row = top; row < bottom; row++)
                for (int64_t col = left; col < right; col++) out[col * rows + row] = x[row * cols + col];
#endif
        }
    }
}
