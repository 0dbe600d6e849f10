/* What each command's help says after its options. Only the table of commands includes this. */
#ifndef FUSE8_CLI_NOTES_H
#define FUSE8_CLI_NOTES_H

/* clang-format off */
static const char general_notes[] =
    "An option that can be repeated gains each value. One that names a single input refuses a second, and for any\n"
    "other the last counts. A link to a model's folder is followed once, at the start.\n"
    "\n"
    "A name is a path, and not a hub id, if it exists, if it has no slash or several before any @, if its OWNER\n"
    "exists in the working directory, or if it ends as a file does. hf://OWNER/NAME is always an id. Without a\n"
    "network, the hub's cache serves. Only the configs, the tokenizer and the safetensors files that the loader\n"
    "reads are fetched.\n"
    "\n"
    "Commands that need Python run in the interpreter that FUSE8_PYTHON names, or else in the one that installed\n"
    "this command, or else in python3. They import nothing from the working directory, and 'python -m fuse8' runs\n"
    "them too.\n";

static const char compile_notes[] =
    "A value of -D is a number, a type, true, false, text or a list of those, and must be of the default's kind\n"
    "unless that is none. It reaches the consts and dims of imported files too. With --weights, a quantized\n"
    "checkpoint sets the recipe.\n";

static const char run_notes[] =
    "The last tensor of a name wins. Floats are converted to the spec's type, and integers to i32. A missing param\n"
    "is an error without --init. A weight that a spec does not use gets a warning, or an error if --init has a\n"
    "param to start. So does an input that the model does not read, which is an error if the results should have\n"
    "depended on it, as with an attention_mask that has zeros. An output that is not finite gets a warning, and is\n"
    "still written.\n"
    "\n"
    "Training reads RESULT.grad, and writes INPUT.grad and PARAM.grad. An absent RESULT.grad is 1 for a first\n"
    "result that is a scalar, and 0 for later results. --state-in and --state-out may name one file if it holds\n"
    "nothing else. Only the recipe delayed has FP8 state, so give that recipe to infer with the scales of training.\n"
    "\n"
    "For several ranks, start tp * dp processes with mpirun. Files hold whole tensors; every rank reads them, and\n"
    "rank 0 writes. With --dp N, inputs, results and their gradients have a leading axis of size N, and PARAM.grad\n"
    "is summed. Each rank takes the GPU with its number within the machine, or the only one that it sees. mpirun\n"
    "binds up to two ranks to one core each, which --bind-to none undoes. A rank that fails prints its number and\n"
    "exits at once.\n";

static const char generate_notes[] =
    "It prints each token as it comes, and fails if the cache or the context fills first. Text runs on one rank.\n"
    "\n"
    "The folder is the last one of --weights that has a config, or else the model's. With a plan or a spec, a\n"
    "weights file that has transformers' name for it stands for its folder. The settings are in\n"
    "generation_config.json, or without that file in config.json, and the context limit is max_position_embeddings\n"
    "or n_positions.\n"
    "\n"
    "By default these keys are followed: repetition_penalty, no_repeat_ngram_size, bad_words_ids, suppress_tokens,\n"
    "sequence_bias, min_length, min_new_tokens, top_k and min_p. 'all' adds do_sample, temperature, top_p,\n"
    "max_new_tokens and max_length; with do_sample, an absent top_k is then 50. Any other key that would change the\n"
    "tokens is refused, unless the part is 'none'. If generation_config.json names no end token, that of\n"
    "config.json holds, whereas transformers runs on; for that, give --end-token none.\n";

static const char bench_notes[] =
    "A training step casts its weights afresh. Several ranks start each step together, and the times are rank 0's.\n"
    "With --prompt or --generate, the figures are medians of the rounds, after one to warm up.\n"
    "\n"
    "The JSON has median_ms, min_ms, max_ms, steps, gflops, compile_ms (for a plan, the time to load it), mode,\n"
    "recipe, target, device, tp, dp and libraries. For tokens it has prefill_tokens_per_s and decode_tokens_per_s,\n"
    "and median_ms is that of one decoded token. libraries says what became of each optional library, with one\n"
    "entry for kernels that are alike: library, outcome, running, ops, the count of kernels, the sizes of the\n"
    "trial, and a reason.\n";

static const char check_notes[] =
    "The JSON has agrees, target, machine (the lines of 'fuse8 info') and cases. Each case has name, libraries (as\n"
    "for bench), and a verdict of agrees, differs or failed. A failed one has a message, and the others have\n"
    "tensors, error, bound, element and seconds. An error that is not finite is null.\n";

static const char audit_notes[] =
    "An audit takes one step on one rank, with no optimizer, so give an f16 model its loss scale as loss.grad.\n"
    "--text fills the plan's batch and length, and labels too if the model takes them. Without --state-in, delayed\n"
    "equals tensorwise. The twin of an FP8 checkpoint has its dequantized weights, so only the casts of inputs are\n"
    "measured. A model with a state is refused: audit a folder in the mode infer, whose precision file also fits\n"
    "serve.\n"
    "\n"
    "The figures, by their keys in the JSON:\n"
    "  snr_db            of a cast against its input, or of a GEMM against the product of the twin's operands.\n"
    "                    A sound cast has 31 dB in E4M3, 25 dB in E5M2, and 17 to 20 dB in E2M1\n"
    "  underflow         the share of nonzero elements that the cast makes zero\n"
    "  saturated         the share that it clips; under nvfp4 a few percent do by design\n"
    "  drift             the relative error before the cast; unknown for experts that the twin routes otherwise\n"
    "  own_error, share  the final error if only this were quantized, and its share. Forward is judged by the\n"
    "                    results and backward by all gradients. Tokens' errors are taken as independent\n"
    "  fast_accum_snr_db, precise_accum_snr_db   of Hopper's accumulator alone, on 256 sums of the GEMM\n"
    "Those are under gemms and their operands, beside error, estimated_error, first_bad, first_nonfinite,\n"
    "conclusion, findings, layers, recipes and precision. The last has linears, error, weight_bytes, fp8_share and\n"
    "fp4_share. A figure that is unknown or not finite is null. The measure relative is the L2 error over the\n"
    "twin's norm, and kl is the mean KL divergence of a row's softmax. Under nvfp4, Wgrad's figures are those after\n"
    "the Hadamard transform, and gradients take other random draws than the plan's.\n"
    "\n"
    "A tensor is bad if it is not finite, if over 10% of it underflows, or if its cast leaves under 15 dB; in FP4,\n"
    "75% and 10 dB. While nothing else is bad, a drift over 50% counts too. The op that made the first NaN is\n"
    "named.\n"
    "\n"
    "A budget leaves alone the linears whose recipe the spec or --precision sets, and the GEMMs that have their own\n"
    "unless their linear leaves FP8. It chooses among none and the recipes that the target runs natively, or else\n"
    "rowwise; cpu and sm_80 count as sm_90. It assumes these times, relative to 16 bits: mxfp4 0.50, nvfp4 0.55,\n"
    "tensorwise 0.64, rowwise 0.68, mxfp8 0.70 and blockwise 0.71, and 4% more for precise sums. FP4 reaches those\n"
    "only on Blackwell, or in decoding. --budget-bytes is for inference, and counts codes, scales and all other\n"
    "params.\n"
    "\n"
    "A static scale comes from the amax on the data, times 2^margin. Without a budget, every linear gets one.\n"
    "--storable rules out precise sums, partial blocks, FP4 for a transposed weight, and what transformers would\n"
    "misread: block recipes for experts, and any recipe for those of gpt-oss. A checkpoint casts the inputs of an\n"
    "nvfp4 linear only if they have a static scale, and otherwise has less error than the audit measured.\n";
/* clang-format on */

#endif
