# docs/reference/known-faults.md is generated from this file, and known.py explains its fields.
# A finding takes the name of the first entry that fits it.

scale-not-positive:
  kernels: [flash, cudnn, fa3, fa4]
  on_a_cpu: [flash]
  what: With a scale of 0 or less, hidden keys give NaN. The kernels hide them with -inf first, and scale afterwards.
  way_around: Multiply q by the scale, and pass a scale of 1.
  seen: ["torch 2.11.0 with cuDNN 9.19, FA3 3.0.0 and FA4 4.0.0b43, on an H200", "torch 2.11.0, on a CPU"]
  symptoms: [output not finite, LSE not finite, gradients not finite, wrong output, wrong LSE, wrong gradients]
  needs: [[a scale of 0 or less]]
  case: {queries: [8], keys: [8], right: 0, scale: -0.1}

unaligned-memory:
  kernels: [flash, efficient, cudnn, fa3]
  what: >-
    A tensor whose rows do not start at multiples of 16 bytes is accepted. It then ruins the CUDA context or ends the process,
    or hangs, or with cuDNN gives a wrong answer.
  way_around: Copy such a slice with `clone`, and its gradient too.
  seen: ["torch 2.11.0 with cuDNN 9.19 and FA3 3.0.0, on an H200"]
  symptoms: [crash, hang, wrong output, output not finite, wrong gradients, gradients not finite]
  needs: [[unaligned memory]]
  case: {queries: [8], keys: [8], strides: {v: odd offset}, poison: true}

cudnn-packed-backward:
  kernels: [cudnn]
  what: PyTorch's cuDNN operator gives wrong gradients for packed input, or ruins the CUDA context.
  way_around: Use the flash kernel, as `varlen_attn` does in this release.
  seen: ["torch 2.11.0 with cuDNN 9.19, on Hopper"]
  symptoms: [wrong gradients, gradients not finite, crash]
  needs: [[packed input, backward]]
  case: {layout: packed, batch: 2, heads: 2, kv_heads: 2, queries: [192], keys: [8], backward: true}

cudnn-packed-hang:
  kernels: [cudnn]
  what: PyTorch's cuDNN operator hangs on packed input with one query in each sequence.
  way_around: Use the flash kernel, as `varlen_attn` does in this release.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [hang]
  needs: [[packed input]]
  case: {layout: packed, batch: 2, keys: [385]}

cudnn-packed-large:
  kernels: [cudnn]
  what: When packed q has over 2^31 elements, the output is wrong, in the first sequences too.
  way_around: Split the batch.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [wrong output]
  needs: [[over 2^31 elements in q, packed input]]
  case: {layout: packed, batch: 1056, heads: 8, kv_heads: 8, dim: 128, value_dim: 128, queries: [2048]}

cudnn-float32-mask:
  kernels: [cudnn]
  what: A float32 mask beside 16-bit q, k and v is accepted, and gives NaN or wrong answers.
  way_around: Give the mask the dtype of q.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [output not finite, wrong output, wrong gradients, gradients not finite]
  needs: [[a mask in float32]]
  case: {queries: [8], keys: [32], mask: band, mask_axes: qk, hidden: lowest, float32_mask: true}

cudnn-broadcast-mask:
  kernels: [cudnn]
  what: A mask whose last axis has the size 1 ruins the CUDA context with a misaligned address.
  way_around: Expand the mask over the keys, and copy it.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [crash]
  needs: [[a mask that is broadcast over the keys]]
  case: {queries: [8], keys: [8], mask: first keys, mask_axes: bq, hidden: "False"}

hidden-rows:
  kernels: [efficient, cudnn, flex]
  on_a_cpu: [flash]
  what: >-
    When a large finite number hides all of a query's keys, its LSE loses the logarithm of their count. Backward then
    weighs each key as if it were the only one.
  way_around: Hide keys with -inf or a boolean mask, or let each query see one key.
  seen: ["torch 2.11.0 with cuDNN 9.19, on Hopper and on a CPU"]
  symptoms: [wrong gradients]
  needs: [[a finite number that hides keys]]
  case: {queries: [128], keys: [128], mask: whole rows, mask_axes: qk, hidden: "-1e9", backward: true}

cudnn-low-scores:
  kernels: [cudnn]
  what: >-
    dq is NaN when all of a query's scores are far below zero, and the keys end half way through a tile of 128.
  way_around: Pad the keys to a multiple of 128, or use another backend.
  seen: ["torch 2.11.0 with cuDNN 9.19 and 9.24, on Hopper"]
  symptoms: [gradients not finite]
  needs: [[lowered scores], [a finite number that hides keys]]
  case: {queries: [192], keys: [192], values: lowered scores, backward: true}

cudnn-dout-strides:
  kernels: [cudnn]
  what: >-
    PyTorch finds a backward plan without looking at the strides of dout. A later call of the same shapes reads its dout with
    the first call's strides. A broadcast dout is then read past its end, which may or may not end the process.
  way_around: Give dout the same strides in every call, as a hook that makes it contiguous does.
  seen: ["torch 2.11.0 with cuDNN 9.19 and 9.24, on Hopper"]
  symptoms: [wrong gradients, gradients not finite, backward drops other weights, crash]
  needs: [[]]
  case: {heads: 2, kv_heads: 2, queries: [128], keys: [128], backward: true}
  earlier: {strides: {dout: heads first}}

cudnn-large-queries:
  kernels: [cudnn]
  what: When q has over 2^31 elements, dq and dk of the last batch entries are wrong.
  way_around: Split the batch.
  seen: ["torch 2.11.0 with cuDNN 9.19, on Hopper"]
  symptoms: [wrong gradients, gradients not finite, crash]
  needs: [[over 2^31 elements in q]]
  case: {batch: 1040, heads: 8, kv_heads: 8, dim: 128, value_dim: 128, queries: [2048], keys: [64], backward: true}

cudnn-far-dout:
  kernels: [cudnn]
  what: A small dout whose strides reach past 2^31 elements gives wrong gradients.
  way_around: Make dout contiguous.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [wrong gradients, gradients not finite]
  needs: [[strides past 2^31]]
  case: {queries: [8], keys: [8], backward: true, strides: {dout: far}, poison: true}

cudnn-hidden-row-output:
  kernels: [cudnn]
  what: A query whose keys a boolean mask all hides gets a mix of their values. PyTorch's other kernels give zeros.
  way_around: Clear those rows of the output and of dout yourself.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [wrong output]
  needs: [[a mask]]
  case: {queries: [4], keys: [8], mask: whole rows, mask_axes: k, hidden: "False"}

cudnn-hidden-row-gradient:
  kernels: [cudnn]
  what: When -inf hides all keys from a call's only query, its dq is NaN. PyTorch's other kernels give zeros.
  way_around: Let the query see one key, and clear its output and dout.
  seen: ["torch 2.11.0 with cuDNN 9.19, on an H200"]
  symptoms: [gradients not finite]
  needs: [[a mask]]
  case: {keys: [8], mask: whole rows, mask_axes: qk, hidden: "-inf", backward: true}

efficient-large-keys:
  kernels: [efficient]
  what: When one sequence's keys have over 2^31 elements, the output is wrong, or an illegal access ruins the CUDA context.
  way_around: Split the heads, and copy each part.
  seen: ["torch 2.11.0, on an H200"]
  symptoms: [wrong output, crash]
  needs: [[over 2^31 elements in k]]
  case: {heads: 32, kv_heads: 32, dim: 128, value_dim: 128, queries: [8], keys: [557056]}

efficient-large-backward:
  kernels: [efficient]
  what: In backward, offsets past 2^31 elements give wrong gradients or ruin the CUDA context. A small tensor with large strides is enough.
  way_around: Split the heads, and copy each part.
  seen: ["torch 2.11.0, on an H200"]
  symptoms: [wrong gradients, crash]
  needs: [[strides past 2^31, backward], [over 2^31 elements in q, backward]]
  case: {heads: 3, kv_heads: 3, queries: [128], backward: true, strides: {k: far}}

flash-large-backward:
  kernels: [flash]
  what: When q has over 2^31 elements, backward ruins the CUDA context with an illegal access.
  way_around: Split the batch.
  seen: ["torch 2.11.0, on an H200"]
  symptoms: [crash]
  needs: [[over 2^31 elements in q, backward]]
  case: {batch: 1065, heads: 8, kv_heads: 8, dim: 128, value_dim: 128, queries: [2047], keys: [7], backward: true}

flash-far-rows:
  kernels: [flash, fa2]
  what: When rows lie so far apart that a tile of them spans over 2^31 elements, backward ruins the CUDA context. A small view is enough.
  way_around: Make the view contiguous.
  seen: ["torch 2.11.0 and FA2 2.8.3.post2, on an H200"]
  symptoms: [crash]
  needs: [[strides past 2^31, backward]]
  case: {dim: 128, value_dim: 128, queries: [128], keys: [44], backward: true, strides: {q: very far}}

flash-wide-window:
  kernels: [flash]
  what: With more queries than keys, a window whose right side is open or reaches past the keys hides the wrong keys.
  way_around: Declare a longest key length that is at least the longest query length, and larger than the window.
  seen: ["torch 2.11.0, on an H200"]
  symptoms: [wrong output, wrong LSE, LSE not finite]
  needs: [[a window, packed input]]
  case: {layout: packed, queries: [437], keys: [8], spare: 1, left: 2943, right: 319}

flex-large-backward:
  kernels: [flex]
  what: >-
    With q of over 2^31 elements and an output of over 2^32, the last head's gradients are wrong. With ALiBi, dk and dv were NaN in
    both runs under `attn-qa fuzz`, but the case's script did not repeat that. Without ALiBi, a script found a row of dk 15% off.
  way_around: Split the heads.
  seen: ["torch 2.11.0, on an H200"]
  symptoms: [gradients not finite, wrong gradients]
  needs: [[over 2^31 elements in q]]
  case: {heads: 32, kv_heads: 32, value_dim: 128, queries: [1067008], keys: [2064], alibi: true, backward: true}

fa3-unused-nan:
  kernels: [fa3]
  what: It loads whole tiles, so NaN in the rows after a sequence's last key reaches the output.
  way_around: Make caches with `torch.zeros`, and clear the pages of a sequence that held NaN.
  seen: ["FA3 3.0.0 with torch 2.11.0, on Hopper"]
  symptoms: [output not finite]
  needs: [[NaN in unused memory, a cache], [NaN in unused memory, padded input]]
  case: {layout: cache, keys: [8], spare: 1, poison: true}

fa3-many-sequences:
  kernels: [fa3]
  what: Over 65,535 sequences or heads end the process in backward. So do that many sequences with split keys.
  way_around: Split the batch or the heads.
  seen: ["FA3 3.0.0 with torch 2.11.0, on Hopper"]
  symptoms: [crash]
  needs: [["over 65,535 sequences"], ["over 65,535 heads"]]
  case: {layout: packed, batch: 66000, queries: [2], keys: [2], backward: true}

fa3-batch-variance:
  kernels: [fa3]
  what: >-
    With `num_splits=1`, a sequence's bits still depend on its batch. FA3 drops a mask that hides nothing from the batch's
    longest sequence, and then takes other tiles.
  way_around: Pack the input, and give every call the same `max_seqlen_q` and `max_seqlen_k`, larger than the window.
  seen: ["FA3 3.0.0 with torch 2.11.0, on Hopper"]
  symptoms: [bits depend on the batch]
  needs: [[num_splits=1]]
  case: {layout: packed, batch: 2, heads: 8, kv_heads: 8, dim: 128, value_dim: 128, queries: [1, 64], keys: [1000, 64], right: 0, num_splits: 1}

fa3-missing-value-kernel:
  kernels: [fa3]
  what: A build without the kernels for unequal head dimensions still accepts keys of 64 with wider values, and answers wrongly. It appends to a cache wrongly too.
  way_around: Build without `FLASH_ATTENTION_DISABLE_HDIMDIFF64`, or pad q and k to the values' dimension.
  seen: ["FA3 3.0.0, cut down to head dimensions 64 and 128, with torch 2.11.0 on an H200"]
  symptoms: [wrong output, output not finite, stray write]
  needs: [[unequal head dimensions]]
  case: {value_dim: 128, keys: [320]}

fa3-padded-splits:
  kernels: [fa3]
  what: With dense tensors, `seqused_q` and several splits, the output of the second sequence is wrong.
  way_around: Pack the queries, or pass `num_splits=1`.
  seen: ["FA3 3.0.0 with torch 2.11.0, on an H200"]
  symptoms: [wrong output, output not finite, wrong LSE, LSE not finite]
  needs: [[several splits, padded input]]
  case: {layout: padded, batch: 2, queries: [8], keys: [193], num_splits: 8}

fa3-padded-backward:
  kernels: [fa3]
  what: >-
    With dense tensors, `seqused_q` and `seqused_k`, dq is NaN when the padding holds NaN, or holds zeros while the scores are far below zero.
    Searches also met NaN with zeros and ordinary scores, which their scripts did not repeat.
  way_around: Pack the sequences.
  seen: ["FA3 3.0.0 with torch 2.11.0, on an H200"]
  symptoms: [gradients not finite, wrong gradients]
  needs: [[padded input]]
  case: {layout: padded, keys: [192], spare: 1, backward: true, poison: true}

fa3-single-head-stride:
  kernels: [fa3]
  what: A tensor of one head whose head axis has a stride of 1 ends the process, though PyTorch calls it contiguous.
  way_around: Copy it with `clone(memory_format=torch.contiguous_format)`.
  seen: ["FA3 3.0.0 with torch 2.11.0, on an H200"]
  symptoms: [crash]
  needs: [[a strided last axis]]
  case: {batch: 2, dim: 128, value_dim: 128, queries: [512], keys: [512], strides: {k: dims apart}}

fa4-padding-nan:
  kernels: [fa4]
  what: With `seqused_q` and `seqused_k`, NaN in the padding reaches the gradients of real tokens.
  way_around: Fill the padding of q, k, v and dout with zeros.
  seen: ["FA4 4.0.0b43 with torch 2.11.0, on an H200"]
  symptoms: [gradients not finite]
  needs: [[NaN in unused memory, padded input]]
  case: {layout: padded, keys: [8], spare: 1, backward: true, poison: true}
