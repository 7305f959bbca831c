// The tiles that a kernel visits in one row of tiles: those that no mask hides wholly.
#pragma once

#include "rules/function_cells.h"
#include "rules/mask_bits.h"

namespace ioattn::rules {

struct Visited {
  int tile = -1;         ///< It is -1 if there is none.
  bool partial = false;  ///< A mask hides some of it.
};

/// Walks the tiles `within` that hold a visible cell. read(cell row, number) gives a Word.
template <int kRows, int kColumns, class Read>
class SparseTiles {
 public:
  IOATTN_RULE SparseTiles(Read read, int row, Span within)
      : read_(read), row_(row), within_(within) {}

  [[nodiscard]] IOATTN_FUNCTION int count() const {
    int count = 0;
    for_each_word([&](int, Cells found) {
      count += count_bits(found.any);
      return true;
    });
    return count;
  }

  /// Calls visit(tile, whether some of it is hidden), last to first.
  template <class Visit>
  IOATTN_FUNCTION void for_each(Visit visit) const {
    for_each_word([&](int word, Cells left) {
      while (left.any != 0) {
        const int bit = highest_bit(left.any);
        left.any ^= 1U << bit;
        const Visited found = at(word, left, bit);
        visit(found.tile, found.partial);
      }
      return true;
    });
  }

  [[nodiscard]] IOATTN_FUNCTION Visited last_before(int end) const {
    const SparseTiles earlier(read_, row_, {within_.begin, min(within_.end, end)});
    Visited last;
    earlier.for_each_word([&](int word, Cells found) {
      if (found.any != 0) last = at(word, found, highest_bit(found.any));
      return found.any == 0;
    });
    return last;
  }

 private:
  static_assert((kRows % kCell == 0 || kCell % kRows == 0) &&
                (kColumns == kCell || kColumns == kStrip));
  static constexpr int kRowCells = ceil_div(kRows, kCell);
  static constexpr int kColumnCells = kColumns / kCell;
  static constexpr int kWordTiles = 32 / kColumnCells;

  static IOATTN_RULE Visited at(int word, Cells tiles, int bit) {
    return {word * kWordTiles + bit / kColumnCells, (tiles.all >> bit & 1) == 0};
  }

  /// Calls visit(number, tiles) from the last word to the first, for as long as it returns true.
  /// It jumps over runs of empty words.
  template <class Visit>
  IOATTN_FUNCTION void for_each_word(Visit visit) const {
    const Span words = tiles_of(within_, kWordTiles);
    IOATTN_NO_UNROLL for (int number = words.end - 1; number >= words.begin;) {
      const Word word = over_rows(number);
      if (!visit(number, tiles(word.cells, number))) return;
      number = word.previous;
    }
  }

  [[nodiscard]] IOATTN_RULE Word over_rows(int number) const {
    const int top = kRows < kCell ? row_ * kRows / kCell : row_ * kRowCells;
    Word x = {{.any = 0, .all = ~0U}};
    // Copies of the read would crowd the mainloop out of a GPU's instruction cache.
    IOATTN_NO_UNROLL for (int i = 0; i < kRowCells; ++i) {
      const Word below = read_(top + i, number);
      x = {{x.cells.any | below.cells.any, x.cells.all & below.cells.all},
           max(x.previous, below.previous)};
    }
    return x;
  }

  /// A tile's bits stand where those of its first column of cells do.
  [[nodiscard]] IOATTN_RULE Cells tiles(Cells x, int word) const {
    if (kColumnCells == 2)
      x = {.any = (x.any | x.any >> 1) & 0x55555555U, .all = x.all & x.all >> 1};
    const auto bits_before = [&](int tile) {
      return low_bits(clamp(tile - word * kWordTiles, 0, int{kWordTiles}) * kColumnCells);
    };
    return {.any = x.any & bits_before(within_.end) & ~bits_before(within_.begin), .all = x.all};
  }

  Read read_;
  int row_;
  Span within_;
};

/// Walks tiles of which `kParts` make a cell. Each counts as its cell does.
template <int kParts, class CellTiles>
struct NarrowTiles {
  CellTiles cells;
  Span within;

  template <class Visit>
  IOATTN_FUNCTION void for_each(Visit visit) const {
    IOATTN_NO_UNROLL for (Visited x = last_before(within.end); x.tile >= 0; x = last_before(x.tile))
      visit(x.tile, x.partial);
  }

  [[nodiscard]] IOATTN_FUNCTION Visited last_before(int end) const {
    end = min(end, within.end);
    if (end <= within.begin) return {};
    const Visited cell = cells.last_before(ceil_div(end, kParts));
    return {min(end, (cell.tile + 1) * kParts) - 1, cell.partial};
  }
};

/// Walks every tile, for a call without a mask.
struct AllTiles {
  Span within;

  [[nodiscard]] IOATTN_RULE int count() const { return within.size(); }

  template <class Visit>
  IOATTN_FUNCTION void for_each(Visit visit) const {
    IOATTN_NO_UNROLL for (int tile = within.end - 1; tile >= within.begin; --tile)
      visit(tile, false);
  }

  [[nodiscard]] IOATTN_RULE Visited last_before(int end) const {
    end = min(end, within.end);
    return {.tile = end > within.begin ? end - 1 : -1};
  }
};

/// Holds a call's masks, as seen from its queries or from its keys.
/// On other boundaries, the compiler reads it so that the backward producers spill more.
struct alignas(16) SideMasks {
  MaskSide blocks;
  MaskBits dense;
  FunctionCells function;

  [[nodiscard]] IOATTN_RULE bool same_for_all_heads() const {
    return blocks.heads <= 1 && dense.mask.heads <= 1 && function.heads <= 1;
  }

  /// The flags say which masks are on. `shown` is the function's part for this sequence and head.
  template <bool kBlocks, bool kDense, int kRows, int kColumns, bool kFunction = false>
  [[nodiscard]] IOATTN_RULE auto visited(int batch, int head, int row, Span within,
                                         CellRows shown = {}) const {
    constexpr bool kSparse = kBlocks || kDense || kFunction;
    if constexpr (kSparse && kColumns < kCell) {
      constexpr int kParts = kCell / kColumns;
      auto cells = visited<kBlocks, kDense, kRows, kCell, kFunction>(
          batch, head, row, tiles_of(within, kParts), shown);
      return NarrowTiles<kParts, decltype(cells)>{cells, within};
    } else if constexpr (kSparse) {
      const auto read = [this, batch, head, shown](int cell_row, int word) {
        constexpr Cells kAll = {.any = ~0U, .all = ~0U};
        Word a = kBlocks ? blocks.word(batch, head, cell_row, word) : Word{kAll, word - 1};
        if (kFunction) {
          const Word own = function.word(shown, cell_row, word);
          a = {both(a.cells, own.cells), min(a.previous, own.previous)};
        }
        const Cells b = kDense ? dense.words.read(batch, head, cell_row, word) : kAll;
        return Word{both(a.cells, b), a.previous};
      };
      return SparseTiles<kRows, kColumns, decltype(read)>(read, row, within);
    } else {
      return AllTiles{within};
    }
  }

 private:
  static IOATTN_RULE Cells both(Cells a, Cells b) { return {a.any & b.any, a.all & b.all}; }
};

}  // namespace ioattn::rules
