// Sliding windows, for the `Depth`, `Height` and `Width` that are defined before this file.
// They are constants, so divisions are cheap and the loops over small windows unroll.

constexpr Index INPUTS = Depth::input * Height::input * Width::input;
constexpr Index OUTPUTS = Depth::output * Height::output * Width::output;
constexpr Index TAPS = Depth::taps * Height::taps * Width::taps;
constexpr int MAX_UNROLLED = 49;

// Where a tap of an output coordinate reads, and whether that is inside the input.
template <class Axis> DEVICE bool locate(Index output, Index tap, Index& input) {
    input = output * Axis::stride + tap * Axis::dilation - Axis::padding;
    return (Offset)input < (Offset)Axis::input;
}

// The same for row-major positions over all three axes.
DEVICE bool tap_position(Offset output, Offset tap, Index& input) {
    constexpr Offset OUTPUT_SLICE = Height::output * Width::output;
    constexpr Offset TAP_SLICE = Height::taps * Width::taps;
    Index z, y, x;
    const bool inside =
        locate<Depth>(output / OUTPUT_SLICE, tap / TAP_SLICE, z) &
        locate<Height>(output % OUTPUT_SLICE / Width::output, tap % TAP_SLICE / Width::taps, y) &
        locate<Width>(output % Width::output, tap % Width::taps, x);
    input = ((Offset)z * Height::input + y) * Width::input + x;
    return inside;
}

// Calls `visit(tap, input, inside)` for each tap of an output position, in order.
template <class Visit> DEVICE void for_each_tap(Index output, Visit visit) {
    constexpr int FACTOR = TAPS <= MAX_UNROLLED ? TAPS : 4;
#pragma unroll FACTOR
    for (Index tap = 0; tap < TAPS; tap++) {
        Index input;
        const bool inside = tap_position(output, tap, input);
        visit(tap, input, inside);
    }
}

// The windows that cover an input coordinate, found by trying each tap or each nearby output,
// whichever are fewer. Windows that do not overlap have one candidate, however large they are.
template <class Axis> struct Covering {
    static constexpr Index NEARBY = (Axis::taps - 1) * Axis::dilation / Axis::stride + 1;
    static constexpr Index CANDIDATES = NEARBY < Axis::taps ? NEARBY : Axis::taps;

    static DEVICE bool find(Offset input, Offset candidate, Offset& tap, Offset& output) {
        const Offset padded = input + Axis::padding;
        if constexpr (NEARBY < Axis::taps) {
            output = padded / Axis::stride - candidate;
            tap = (padded - output * Axis::stride) / Axis::dilation;
        } else {
            tap = candidate;
            output = (padded - tap * Axis::dilation) / Axis::stride;
        }
        // A coordinate that went below zero has wrapped, and fails these as well.
        return tap < Axis::taps && output < Axis::output &&
               output * Axis::stride + tap * Axis::dilation == padded &&
               tap * Axis::dilation <= padded;
    }
};

// Calls `visit(tap, output)` for each window that covers an input position, in a fixed order.
template <class Visit> DEVICE void for_each_window(Offset input, Visit visit) {
    constexpr Offset INPUT_SLICE = Height::input * Width::input;
    constexpr Offset ACROSS = Covering<Width>::CANDIDATES;
    constexpr Offset SLICE = Covering<Height>::CANDIDATES * ACROSS;
    constexpr Offset CANDIDATES = Covering<Depth>::CANDIDATES * SLICE;
    constexpr int FACTOR = CANDIDATES <= MAX_UNROLLED ? CANDIDATES : 4;
    const Offset z = input / INPUT_SLICE, y = input % INPUT_SLICE / Width::input;
    const Offset x = input % Width::input;
#pragma unroll FACTOR
    for (Offset n = 0; n < CANDIDATES; n++) {
        Offset tap[3], output[3];
        if (Covering<Depth>::find(z, n / SLICE, tap[0], output[0]) &
            Covering<Height>::find(y, n % SLICE / ACROSS, tap[1], output[1]) &
            Covering<Width>::find(x, n % ACROSS, tap[2], output[2])) {
            visit((Index)((tap[0] * Height::taps + tap[1]) * Width::taps + tap[2]),
                  (Index)((output[0] * Height::output + output[1]) * Width::output + output[2]));
        }
    }
}
