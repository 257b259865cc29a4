// Built with one of HALF, BFLOAT16, FLOAT and DOUBLE, with CHANNELS_LAST as 0 or 1, and with GEOMETRY as the
// names of Geometry's fields.

typedef struct { int GEOMETRY; } Geometry;

#if defined(HALF)
typedef half Stored;
typedef float Sum;
#define LOAD(from, at) vload_half(at, from)
#define STORE(to, at, value) vstore_half_rte(value, at, to)

#elif defined(BFLOAT16)
typedef ushort Stored;
typedef float Sum;
#define LOAD(from, at) as_float((uint)from[at] << 16)
#define STORE(to, at, value) to[at] = to_bfloat16(value)

// Rounds to the nearest, and to even at a tie. That could carry a NaN over into a number.
ushort to_bfloat16(float value) {
    const uint bits = as_uint(value);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

#else
#if defined(DOUBLE)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double Stored;
#else
typedef float Stored;
#endif
typedef Stored Sum;
#define LOAD(from, at) from[at]
#define STORE(to, at, value) to[at] = value
#endif

// A work-item owns one output, and neighbours own neighbours in memory. So their reads run along a row in NCHW,
// and along the channels in NHWC. `scale` and `shift` may be null.
__kernel void depthwise(
    __global const Stored *restrict x, __global const Stored *restrict weight,
    __global const Stored *restrict scale, __global const Stored *restrict shift,
    __global Stored *restrict result, const uint outputs, const int relu, const Geometry g
) {
    const uint at = get_global_id(0);
    if (at >= outputs) return;

#if CHANNELS_LAST
    const uint out_channel = at % g.out_channels, pixel = at / g.out_channels;
    const uint col = pixel % g.out_width, line = pixel / g.out_width;
    const uint row = line % g.out_height, image = line / g.out_height;
    const uint first_pixel = image * g.height * g.width * g.channels + out_channel / g.multiplier;
    const uint first_tap = out_channel, pixel_step = g.channels, tap_step = g.out_channels;
#else
    const uint col = at % g.out_width, line = at / g.out_width;
    const uint row = line % g.out_height, plane = line / g.out_height;
    const uint out_channel = plane % g.out_channels;
    const uint first_pixel = plane / g.multiplier * g.height * g.width;
    const uint first_tap = out_channel * g.filter_height * g.filter_width, pixel_step = 1, tap_step = 1;
#endif

    Sum sum = 0;
    for (int down = 0; down < g.filter_height; ++down) {
        // Places before the image wrap around to beyond it.
        const uint i = row * g.stride_down + down * g.dilation_down - g.top;
        for (int across = 0; across < g.filter_width; ++across) {
            const uint j = col * g.stride_across + across * g.dilation_across - g.left;
            const bool inside = i < (uint)g.height && j < (uint)g.width;
            const Sum value = inside ? LOAD(x, first_pixel + (i * g.width + j) * pixel_step) : 0;
            sum += value * LOAD(weight, first_tap + (down * g.filter_width + across) * tap_step);
        }
    }
    if (scale) sum *= LOAD(scale, out_channel);
    if (shift) sum += LOAD(shift, out_channel);
    if (relu && sum < 0) sum = 0;  // fmax would lose a NaN
    STORE(result, at, sum);
}
