// Tiles: up to RUNS runs of up to LENGTH elements, copied by a block to shared memory.
//
// Runs may start anywhere. Each keeps its alignment in the copy, so that all its whole sectors move
// as vectors, and no sector is read twice.
template <class T, int THREADS, int RUNS, int LENGTH> struct Tile {
    static constexpr int WIDTH = sizeof(uint4) / sizeof(T), SECTOR = 2 * WIDTH;
    // The threads that copy one run.
    static constexpr int TEAM = RUNS == 1 ? THREADS : WARP, TEAMS = THREADS / TEAM;
    static constexpr int ROUNDS = (RUNS + TEAMS - 1) / TEAMS;
    static constexpr int VECTORS = (LENGTH / WIDTH + TEAM - 1) / TEAM;

    // This thread's share of a run: every TEAMth vector, and perhaps one element of an end.
    struct Share {
        int cell, first, limit, loose;
        bool has_loose;
        uint4 vectors[VECTORS];
        T element;
    } shares[ROUNDS];
    T* cells;
    int pitch;

    DEVICE void fetch(uint4* memory, const T* from, int runs, int length, i64 stride) {
        cells = (T*)memory + (u64)from / sizeof(T) % WIDTH;
        pitch = LENGTH + (stride & (WIDTH - 1));
        const int member = threadIdx.x % TEAM;
        UNROLLED(round, ROUNDS) {
            const int run = round * TEAMS + (TEAMS > 1 ? threadIdx.x / TEAM : 0);
            const T* start = from + run * stride;
            const int count = run < runs ? length : 0;
            const int head = min(count, (int)(-((u64)start / sizeof(T)) % SECTOR));
            Share& share = shares[round];
            share.cell = run * pitch;
            share.first = head + member * WIDTH;
            share.limit = count - ((count - head) & (SECTOR - 1));
            share.loose = member < SECTOR ? member : share.limit + member - SECTOR;
            share.has_loose = share.loose < (member < SECTOR ? head : count);
            UNROLLED(i, VECTORS) {
                const int at = share.first + i * TEAM * WIDTH;
                if (at < share.limit) share.vectors[i] = *(const uint4*)(start + at);
            }
            if (share.has_loose) share.element = start[share.loose];
        }
    }

    DEVICE void place() {
        UNROLLED(round, ROUNDS) {
            const Share& share = shares[round];
            UNROLLED(i, VECTORS) {
                const int at = share.first + i * TEAM * WIDTH;
                if (at < share.limit) *(uint4*)(cells + share.cell + at) = share.vectors[i];
            }
            if (share.has_loose) cells[share.cell + share.loose] = share.element;
        }
    }

    DEVICE T at(int run, int element) const { return cells[run * pitch + element]; }
};
