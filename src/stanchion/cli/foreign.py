"""The flags of vLLM 0.33, and some older ones, that the table of flags does not list.

They stop a start as any unknown flag does, but are not taken for typos or for prefixes.
"""

_SPELLINGS = """
--additional-config --aggregate-engine-logging --allow-deprecated-quantization
--anthropic-disabled-thinking-effort --attention-config --aux-output-config --calculate-kv-scales
--cohere-format --cohere-is-reasoning-model --cp-kv-cache-interleave-size
--cpu-distributed-timeout-seconds --cpu-offload-params --cuda-graph-sizes --cudagraph-capture-sizes
--cudagraph-metrics --custom-histogram-buckets --data-parallel-multi-port-external-lb
--data-parallel-supervisor-port --dbo-decode-token-threshold --dbo-prefill-token-threshold
--dcp-comm-backend --dcp-kv-cache-interleave-size --dcp-q-replicate --decode-context-parallel-size
--device-ids --device-memory-utilization --diffusion-config --disable-async-output-proc
--disable-chunked-mm-input --disable-hybrid-kv-cache-manager --disable-nccl-for-dp-synchronization
--distributed-timeout-seconds --dp-supervisor-probe-failure-threshold
--dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s --dp-sync-interval
--ec-manager-config --ec-transfer-config --elastic-ep-max-dp-size --enable-batch-sharded-sampling
--enable-cumem-allocator --enable-dbo --enable-elastic-ep --enable-ep-weight-filter --enable-eplb
--enable-fault-tolerance --enable-flash-late-interaction --enable-hc-sp
--enable-layerwise-nvtx-tracing --enable-log-deltas --enable-log-outputs
--enable-logging-iteration-details --enable-mamba-cache-stochastic-rounding
--enable-mamba-shared-prefix-checkpoint --enable-mfu-metrics --enable-mixed-moe-lora-format
--enable-mm-embeds --enable-moe-shared-loras --enable-nccl-comm-suspend --enable-offline-docs
--enable-per-request-metrics --enable-prompt-adapter --enable-prompt-embeds
--enable-return-routed-experts --enable-scale-out --enable-shm-tensor-arena --enable-ssl-refresh
--enable-tokenizer-info-endpoint --enable-trace-replay --engine-use-ray --engram-config
--eplb-config --exclude-tools-when-tool-choice-none --expert-placement-strategy
--fail-on-environ-validation --fault-tolerance-config --fingerprint-mode --fingerprint-value
--gdn-prefill-backend --grpc --grpc-port --guided-decoding-disable-any-whitespace
--guided-decoding-disable-fallback --h11-max-header-count --h11-max-incomplete-event-size
--hf-config-path --ignore-patterns --interleave-mm-strings --io-processor-plugin --ir-op-priority
--jit-monitor-mode --jit-monitor-verbose --kda-decode-backend --kda-prefill-backend --kernel-config
--kv-cache-dtype-skip-layers --kv-cache-metrics --kv-cache-metrics-sample --kv-events-config
--kv-sharing-fast-prefill --linear-backend --log-config-file --log-error-stack --log-level
--logging-config --logits-processor-pattern --long-lora-scaling-factors
--long-prefill-token-threshold-adaptive --mamba-backend --mamba-block-size
--mamba-cache-dtype --mamba-cache-mode --mamba-cache-philox-rounds --mamba-ssm-cache-dtype
--mamba-ssu-algorithm --master-addr --master-port --max-cudagraph-capture-size
--max-long-partial-prefills --max-lora-cls-labels --max-num-active-seqs --max-num-queued-tokens
--max-num-scheduled-tokens --max-parallel-loading-workers --max-prompt-adapters --media-io-kwargs
--mm-device-do-normalize --mm-encoder-attn-backend --mm-encoder-attn-dtype
--mm-encoder-fp8-scale-path --mm-encoder-fp8-scale-save-margin --mm-encoder-fp8-scale-save-path
--mm-encoder-only --mm-hasher-algorithm --mm-ipc-gpu-memory-gb --mm-processor-device
--mm-shm-cache-max-object-size-mb --mm-tensor-ipc --model-class-overrides
--model-loader-extra-config --monokernel --multi-step-stream-outputs --nnodes --node-rank
--num-lookahead-slots --numa-bind --numa-bind-cpus --numa-bind-nodes --offload-backend
--offload-group-size --offload-num-in-group --offload-params --offload-prefetch-step
--override-neuron-config --per-request-spec-decode-metrics --performance-mode
--prefill-context-parallel-size --prefill-schedule-interval --prefix-cache-retention-interval
--prefix-match-unit --profiler-config --prompt-adapters --pt-load-map-location --quantization-config
--quantization-param-path --ray-workers-use-nsight --reasoning-config --reasoning-effort-map
--reasoning-parser-plugin --renderer-num-workers --replayssm-buffer-len --return-sampling-mask
--safetensors-prefetch-block-size --safetensors-prefetch-num-threads --scheduler-cls
--scheduler-delay-factor --scheduler-reserve-full-isl --show-hidden-metrics-for-version
--sleep-mode-backend --sleep-mode-offload-cudagraph --sleep-preserve-parameter-names
--sparse-indexer-topk-backend --specialize-active-lora
--speculative-disable-by-batch-size --speculative-draft-tensor-parallel-size
--speculative-max-model-len --sse-keep-alive-interval --swa-bounded-replay --tokenizer-pool-size
--tokenizer-pool-type --tokens-only --tool-server --tool-strict-level --trust-request-mm-kwargs
--ubatch-size --use-fp64-gumbel --use-replayssm --video-pruning-method --video-pruning-rate
--watchdog-config --watermark --watermark-config --weight-transfer-config --worker-cls
--worker-extension-cls --worker-use-ray -ac -dc -dcp -dpm -n -pcp -r
"""

_BATCH_SPELLINGS = "--enable-metrics --host --output-tmp-dir --port --url"

_BENCH_SPELLINGS = """
--append-result --burstiness --dataset-path --extra-body --frequency-penalty --goodput --header
--hf-output-len --hf-split --hf-subset --input-len --label --logprobs --lora-assignment
--lora-modules --metadata --metric-percentiles --min-p --num-warmups --output-len
--percentile-metrics --plot-timeline --presence-penalty --probe-request-rate --profile
--ramp-up-end-rps --ramp-up-start-rps --ramp-up-strategy --random-range-ratio
--ready-check-timeout-sec --repetition-penalty --request-id-prefix --save-detailed --self-timed
--tokenizer-mode --top-k --top-p --use-beam-search
"""

FOREIGN = frozenset(_SPELLINGS.split())
FOREIGN_TO_BATCH = FOREIGN.union(_BATCH_SPELLINGS.split())
FOREIGN_TO_BENCH = frozenset(_BENCH_SPELLINGS.split())
