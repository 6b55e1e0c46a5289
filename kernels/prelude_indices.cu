// Dividing, searching and checking indices.

// n / d for n below 2^31, where `shift` is ceil(log2 d) and `magic` is 2^32 (2^shift - d) / d + 1.
DEVICE u32 quotient(u32 n, u32 magic, u32 shift) { return (__umulhi(n, magic) + n) >> shift; }

DEVICE i64 clamped(i64 index, i64 extent) { return minimum(maximum(index, 0ll), extent - 1); }

// The position of the first of `count` sorted keys that is not below `key`.
template <class Index> DEVICE Index lower_bound(const u64* keys, Index count, u64 key) {
    Index low = 0, high = count;
    while (low < high) {
        const Index middle = low + (high - low) / 2;
        if (keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    return low;
}

constexpr u64 NO_FAULT = ~0ull;

// Keeps the least fault in the status word, so the same one is reported whichever thread is first.
DEVICE i64 checked(i64 index, i64 extent, u32 check, u64* status, bool inside) {
    if ((u64)index < (u64)extent) return index;
    const i64 saturated = minimum(maximum(index, -(1ll << 31)), (1ll << 31) - 1);
    if (inside) atomicMin(status, (u64)check << 32 | (u64)(saturated + (1ll << 31)));
    return 0;
}
