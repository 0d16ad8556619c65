// The sizes that the model, its kernels and its batches agree on.
#pragma once

namespace ctxbroker::train {

constexpr int kVocabulary = 256;
constexpr int kContext = 8;     ///< The bytes that one prediction sees.
constexpr int kEmbedding = 16;  ///< The numbers that stand for one byte.
constexpr int kFeatures = kContext * kEmbedding;
constexpr int kHidden = 128;

/// A batch is made of windows of text. Each gives kTargets predictions, or rows: row r sees the
/// kContext bytes from offset r, and is scored on the next one.
constexpr int kTargets = 8;
constexpr int kWindow = kContext + kTargets;

/// The neighbouring outputs that one thread of a matrix product computes. It loads each input once
/// for all of them, and the host build can use vector instructions.
constexpr int kStrip = 8;
static_assert(kFeatures % kStrip == 0 && kHidden % kStrip == 0 && kVocabulary % kStrip == 0);

}  // namespace ctxbroker::train
