// A 3x3 depthwise convolution in NCHW with a padding of 1, which op/conv3x3.yaml names.
// A block of BLOCK_X by BLOCK_Y threads owns a tile of one plane, and a thread TILE_X by TILE_Y of its outputs.
// With SHARED, the block first copies its part of the input to shared memory.

constexpr int WIDE = BLOCK_X * TILE_X, HIGH = BLOCK_Y * TILE_Y;

__global__ void conv3x3(const float* __restrict__ x, const float* __restrict__ weight, float* __restrict__ out,
                        int channels, int height, int width) {
    const int left = blockIdx.y * WIDE, top = blockIdx.z * HIGH;
    x += (long long)blockIdx.x * height * width;
    out += (long long)blockIdx.x * height * width;
    auto input = [&](int row, int col) {
        return (unsigned)row < (unsigned)height && (unsigned)col < (unsigned)width ? x[row * width + col] : 0.0f;
    };

#if SHARED
    extern __shared__ float window[];
    for (int at = threadIdx.y * BLOCK_X + threadIdx.x; at < (HIGH + 2) * (WIDE + 2); at += BLOCK_X * BLOCK_Y)
        window[at] = input(top - 1 + at / (WIDE + 2), left - 1 + at % (WIDE + 2));
    __syncthreads();
#endif

    float taps[9], sums[TILE_Y][TILE_X] = {};
#pragma unroll
    for (int tap = 0; tap < 9; tap++) taps[tap] = weight[blockIdx.x % channels * 9 + tap];

    const int down = threadIdx.y * TILE_Y, across = threadIdx.x * TILE_X;
#pragma unroll
    for (int r = 0; r < TILE_Y + 2; r++) {
#pragma unroll
        for (int c = 0; c < TILE_X + 2; c++) {
#if SHARED
            const float value = window[(down + r) * (WIDE + 2) + across + c];
#else
            const float value = input(top + down + r - 1, left + across + c - 1);
#endif
#pragma unroll
            for (int tap = 0; tap < 9; tap++) {
                const int i = r - tap / 3, j = c - tap % 3;
                if (i >= 0 && i < TILE_Y && j >= 0 && j < TILE_X) sums[i][j] += value * taps[tap];
            }
        }
    }

#pragma unroll
    for (int i = 0; i < TILE_Y; i++) {
#pragma unroll
        for (int j = 0; j < TILE_X; j++) {
            const int row = top + down + i, col = left + across + j;
            if (row < height && col < width) out[row * width + col] = sums[i][j];
        }
    }
}
