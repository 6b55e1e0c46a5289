// Vector accesses: N elements at an address aligned to their size, or to 16 bytes.

template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<1> { using Type = u8; };

template <class T, int N> union Vector {
    using Type = typename Word<N * sizeof(T)>::Type;
    static constexpr int WORDS = N * sizeof(T) / sizeof(Type);
    Type words[WORDS];
    T elements[N];

    DEVICE void read(const T* from) { UNROLLED(i, WORDS) words[i] = ((const Type*)from)[i]; }

    // Lanes that the mask leaves out are zero.
    template <class Mask> DEVICE void read(const T* from, Mask mask) {
        UNROLLED(i, WORDS) words[i] = {};
        if (mask.all()) {
            read(from);
        } else if constexpr (Mask::CAN_BE_PARTIAL) {
            if (mask.any()) UNROLLED(j, N) if (mask.has(j)) elements[j] = from[j];
        }
    }

    // The same from any address in a row, by way of the two aligned vectors that it straddles.
    template <class Mask> DEVICE void read_unaligned(const T* from, Mask mask) {
        const int skew = (u64)from / sizeof(T) % N;
        Vector low, high;
        low.read(from - skew, Mask{mask.first - skew, mask.columns});
        high.read(from - skew + N, Mask{mask.first - skew + N, skew ? mask.columns : 0});
        T both[2 * N];
        UNROLLED(j, N) both[j] = low.elements[j], both[N + j] = high.elements[j];
        // Registers cannot be indexed, so the elements move by each power of two in turn.
#pragma unroll
        for (int step = N / 2; step > 0; step /= 2) {
            UNROLLED(j, N + N / 2) {
                const T here = both[j], further = both[j + step];
                both[j] = skew & step ? T(further) : T(here);
            }
        }
        UNROLLED(j, N) elements[j] = both[j];
    }
};

template <class W, int N, class T> DEVICE void store_vector(T* to, const W (&values)[N]) {
    using V = Vector<T, N>;
    V vector;
    UNROLLED(j, N) vector.elements[j] = narrow<T>(values[j]);
    UNROLLED(i, V::WORDS) ((typename V::Type*)to)[i] = vector.words[i];
}

template <class W, int N, class T> DEVICE void add_vector(W (&sum)[N], const T* from) {
    Vector<T, N> vector;
    vector.read(from);
    UNROLLED(j, N) sum[j] += widen(vector.elements[j]);
}

// Which lanes of a vector are inside the domain: all or none.
struct Whole {
    static constexpr bool CAN_BE_PARTIAL = false;
    bool inside;
    DEVICE bool any() const { return inside; }
    DEVICE bool all() const { return inside; }
    DEVICE bool has(int) const { return inside; }
};

// The same for a vector that starts at column `first` and may hang over either end of a row.
template <class Index, class Offset, int N> struct Ragged {
    static constexpr bool CAN_BE_PARTIAL = true;
    Index first, columns;
    DEVICE bool any() const { return columns > 0 && first < columns; }
    DEVICE bool all() const { return first >= 0 && first + N <= columns; }
    DEVICE bool has(int j) const { return (Offset)(first + j) < (Offset)columns; }
};

template <class W, int N, class T, class Mask>
DEVICE void store(T* to, const W (&values)[N], Mask mask) {
    if (mask.all()) {
        store_vector(to, values);
    } else if constexpr (Mask::CAN_BE_PARTIAL) {
        UNROLLED(j, N) if (mask.has(j)) to[j] = narrow<T>(values[j]);
    }
}
