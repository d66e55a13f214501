# Generated from crds/finetune_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.finetune.dev
  annotations:
    finetune.dev/pod-settings: {{ include "finetune.podSettings" . | quote }}
    helm.sh/resource-policy: keep
spec:
  group: finetune.dev
  scope: Namespaced
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: GPUs
      type: string
      jsonPath: .status.summary.gpus
      priority: 0
    - name: Step
      type: string
      jsonPath: .status.summary.step
      priority: 0
    - name: Loss
      type: string
      jsonPath: .status.summary.loss
      priority: 0
    - name: Left
      type: string
      jsonPath: .status.summary.timeLeft
      priority: 0
    - name: Reason
      type: string
      jsonPath: .status.reason
      priority: 0
    - name: Attention
      type: string
      jsonPath: .status.runtime.attention
      priority: 1
    - name: Tokens/s
      type: string
      jsonPath: .status.summary.tokensPerSecond
      priority: 1
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    schema:
      openAPIV3Schema:
        type: object
        description: Fine-tunes one model on one dataset, on hardware that the operator chooses.
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What to fine-tune, on which data, and where the result goes.
            properties:
              model:
                description: The model to start from.
                properties:
                  uri:
                    description: hf://owner/name, pvc://claim/path, s3://bucket/key or a path, of a model, a PEFT adapter,
                      an output or one of its checkpoints. job://name is the output of that job in the same namespace, which
                      this one waits for.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|job)://[^/]'')'
                      message: use hf://, pvc://, s3://, job:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  revision:
                    default: main
                    description: The branch, tag or commit of an hf:// model. The commit it resolves to is recorded and kept.
                    maxLength: 256
                    minLength: 1
                    type: string
                  trustRemoteCode:
                    default: false
                    description: Run the Python code that ships with the model instead of transformers' own class.
                    type: boolean
                  cacheUri:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A pvc:// or s3:// folder that jobs share, so that an hf:// model is downloaded once for all
                      of them.
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(pvc|s3)://[^/]'')'
                      message: use pvc://, s3:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  chatTemplate:
                    maxLength: 49152
                    minLength: 1
                    type: string
                    description: The text of a Jinja chat template to train and export with, instead of the model's own.
                  specialTokens:
                    items:
                      maxLength: 128
                      minLength: 1
                      pattern: \S
                      type: string
                    maxItems: 1024
                    type: array
                    description: Texts to add to the tokenizer as one token each. They are trained, under LoRA too, and exported.
                  maxImagePixels:
                    maximum: 64000000
                    minimum: 1
                    type: integer
                    description: Larger images are scaled down to this many pixels, and the exported processor says the same.
                      By default the model's own processor decides.
                  quantization:
                    type: string
                    enum:
                    - nf4
                    description: Hold the frozen base in 4 bits (QLoRA), which takes under a third of its memory. Needs lora.
                required:
                - uri
                type: object
              dataset:
                description: The examples to train on.
                properties:
                  uri:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'A file, folder or glob: pvc://claim/path, s3://bucket/key, configmap://name/key, hf://datasets/...
                      or a path.'
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|configmap)://[^/]'')'
                      message: use hf://, pvc://, s3://, configmap:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  mix:
                    items:
                      description: One source of a mix. A field that is absent here takes the dataset's value.
                      properties:
                        uri:
                          description: A file, folder or glob, as for the dataset's uri.
                          maxLength: 1024
                          minLength: 1
                          type: string
                          x-kubernetes-validations:
                          - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|configmap)://[^/]'')'
                            message: use hf://, pvc://, s3://, configmap:// or a plain path
                          - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                            message: must not contain '..'
                        columns:
                          description: Which columns hold the examples.
                          properties:
                            prompt:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that becomes the user's turn.
                            completion:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that becomes the assistant's turn.
                            messages:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds a list of chat messages.
                            text:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds plain text, all of which is trained.
                            chosen:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column of a pair's better answer. Without prompt, it holds the whole chat.
                            rejected:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column of a pair's worse answer.
                            images:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds a row's image or images. By default images, image or image_url.
                          type: object
                          x-kubernetes-validations:
                          - message: prompt and completion go together
                            rule: has(self.chosen) || has(self.prompt) == has(self.completion)
                          - message: chosen and rejected go together
                            rule: has(self.chosen) == has(self.rejected)
                          - message: name either prompt and completion, or messages, or text, or chosen and rejected
                            rule: '[has(self.completion), has(self.messages), has(self.text), has(self.chosen)].filter(x,
                              x).size() in (has(self.images) ? [0, 1] : [1])'
                        subset:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: A config of the dataset's card.
                        split:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The split to train on.
                        maxRows:
                          minimum: 1
                          type: integer
                          description: Read only the first so many rows.
                        system:
                          maxLength: 16384
                          minLength: 1
                          type: string
                          description: The system prompt for chats that have none.
                        repeat:
                          default: 1
                          description: How often its rows are trained in an epoch. A fraction is a seeded share. Rows are
                            held out first.
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          minimum: 0
                      required:
                      - uri
                      type: object
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: Several sources to train on together, instead of uri.
                  columns:
                    description: Which columns hold the examples. Detected when absent.
                    properties:
                      prompt:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that becomes the user's turn.
                      completion:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that becomes the assistant's turn.
                      messages:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds a list of chat messages.
                      text:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds plain text, all of which is trained.
                      chosen:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column of a pair's better answer. Without prompt, it holds the whole chat.
                      rejected:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column of a pair's worse answer.
                      images:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds a row's image or images. By default images, image or image_url.
                    type: object
                    x-kubernetes-validations:
                    - message: prompt and completion go together
                      rule: has(self.chosen) || has(self.prompt) == has(self.completion)
                    - message: chosen and rejected go together
                      rule: has(self.chosen) == has(self.rejected)
                    - message: name either prompt and completion, or messages, or text, or chosen and rejected
                      rule: '[has(self.completion), has(self.messages), has(self.text), has(self.chosen)].filter(x, x).size()
                        in (has(self.images) ? [0, 1] : [1])'
                  subset:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: A config of the dataset's card. Without a card it is a subfolder, and in a workbook a sheet.
                  split:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: The split to train on. By default train, where a card or save_to_disk declares the splits.
                  maxRows:
                    minimum: 1
                    type: integer
                    description: Read only the first so many rows.
                  system:
                    maxLength: 16384
                    minLength: 1
                    type: string
                    description: The system prompt for chats that have none.
                  evalFraction:
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    description: The fraction of rows to hold out for evaluation. By default no rows are held out.
                    maximum: 1
                  evalUri:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A separate dataset for evaluation, with the same columns, subset and system prompt.
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|configmap)://[^/]'')'
                      message: use hf://, pvc://, s3://, configmap:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  ignore:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                    description: 'What may be left out of the examples: reasoning, tools, images, longRows, or the name of
                      a column or of a message''s field. A job that would lose anything else is refused, with the word to
                      add here.'
                  maxBadRows:
                    default: 0
                    description: How many unreadable rows may be skipped. One more fails the job.
                    minimum: 0
                    type: integer
                type: object
                x-kubernetes-validations:
                - message: set evalFraction or evalUri, not both
                  rule: '!(has(self.evalUri) && has(self.evalFraction) && self.evalFraction > 0.0)'
                - message: set either uri or mix
                  rule: has(self.uri) != has(self.mix)
              output:
                description: The folder for the tuned model, its checkpoints and its metrics. Deleting the job never deletes
                  it.
                properties:
                  uri:
                    description: pvc://claim/path, s3://bucket/key or a path on a persistent volume that spec.pod mounts.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(pvc|s3)://[^/]'')'
                      message: use pvc://, s3:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  merged:
                    default: false
                    description: 'With LoRA, also write merged/: the base model with the adapter merged into its weights.'
                    type: boolean
                  select:
                    default: last
                    description: 'The step to export: the last, or the one with the lowest held-out loss.'
                    enum:
                    - last
                    - best
                    type: string
                required:
                - uri
                type: object
              lora:
                description: Train low-rank adapters on linear layers, instead of all weights.
                properties:
                  rank:
                    default: 16
                    description: The rank of each adapter.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  alpha:
                    default: 32
                    description: Adapters are scaled by alpha / rank.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  targetModules:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 1024
                    minItems: 1
                    type: array
                    description: The layers to adapt, each by its name or the end of it, such as q_proj. By default all but
                      the head.
                  dropout:
                    default: 0
                    description: The share of each adapter's inputs that is dropped in training.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  experts:
                    default: false
                    description: Also adapt each of a mixture's fused experts, which hold most of its weights.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: PEFT has no dropout for adapters on experts; remove dropout or experts
                  rule: '!self.experts || self.dropout == 0.0'
              training:
                description: The objective, duration, batch size and optimizer. The result depends on these and not on the
                  hardware.
                properties:
                  objective:
                    default: causal-lm
                    description: causal-lm predicts the next token; masked-lm predicts masked tokens, for encoders such as
                      ESM. dpo, simpo and orpo train on pairs of a chosen and a rejected answer.
                    enum:
                    - causal-lm
                    - masked-lm
                    - dpo
                    - simpo
                    - orpo
                    type: string
                  preference:
                    description: The loss of the objectives dpo, simpo and orpo.
                    properties:
                      beta:
                        exclusiveMinimum: true
                        type: number
                        description: Scales the difference between the answers, or in ORPO weighs that term. By default 0.1,
                          or 2 with simpo.
                        minimum: 0
                      loss:
                        default: sigmoid
                        description: DPO's loss.
                        enum:
                        - sigmoid
                        - ipo
                        - hinge
                        type: string
                      gamma:
                        default: 1
                        description: The margin that SimPO asks for.
                        minimum: 0
                        type: number
                      nllWeight:
                        default: 0
                        description: Adds this many times the mean negative log-likelihood of the step's chosen tokens.
                        minimum: 0
                        type: number
                    type: object
                  epochs:
                    maximum: 10000
                    minimum: 1
                    type: integer
                    description: Passes over the data. By default 1, unless maxSteps is set.
                  maxSteps:
                    maximum: 100000000
                    minimum: 1
                    type: integer
                    description: The number of optimizer steps, instead of epochs. The data repeats as often as needed.
                  batchSize:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: 'The global batch size: examples in one step, over all ranks. By default 32, unless tokensPerStep
                      is set.'
                  tokensPerStep:
                    maximum: 1000000000
                    minimum: 1
                    type: integer
                    description: The global batch size in tokens, instead of batchSize. Each step takes as many whole examples
                      as fit.
                  maxLength:
                    maximum: 16777216
                    minimum: 2
                    type: integer
                    description: The most tokens in one example, or in a pair's prompt and either answer. Longer examples
                      are truncated on the right, and plain text is split. By default nothing is cut, and plain text is split
                      at 4096, or at the model's context length if that is less.
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: The peak learning rate. By default 2e-5, or 2e-4 with LoRA. On pairs it is 1e-6, or 1e-5
                      with LoRA.
                    minimum: 0
                  schedule:
                    default: cosine
                    description: The learning-rate schedule after warm-up.
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupRatio:
                    default: 0.03
                    description: The fraction of steps over which the learning rate rises. Of w such steps, step k has k /
                      (w + 1) of it.
                    maximum: 1
                    minimum: 0
                    type: number
                  weightDecay:
                    default: 0
                    description: AdamW's weight decay, which applies to parameters of two or more dimensions.
                    minimum: 0
                    type: number
                  maxGradNorm:
                    default: 1.0
                    description: The global norm to which gradients are clipped. 0 turns clipping off.
                    minimum: 0
                    type: number
                  shuffle:
                    default: true
                    description: Shuffle the examples in each epoch. false keeps the order of the files.
                    type: boolean
                  seed:
                    default: 0
                    description: Seeds the order of examples, the held-out rows, LoRA's initial values and dropout.
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  earlyStoppingPatience:
                    minimum: 1
                    type: integer
                    description: End the run after this many evaluations in a row without a better held-out loss.
                type: object
                x-kubernetes-validations:
                - message: set epochs or maxSteps, not both
                  rule: '!(has(self.epochs) && has(self.maxSteps))'
                - message: set batchSize or tokensPerStep, not both
                  rule: '!(has(self.batchSize) && has(self.tokensPerStep))'
                - message: preference needs the objective dpo, simpo or orpo
                  rule: '!has(self.preference) || self.objective in [''dpo'', ''simpo'', ''orpo'']'
                - message: preference.loss applies only to the objective dpo
                  rule: '!has(self.preference) || self.preference.loss == ''sigmoid'' || self.objective == ''dpo'''
                - message: preference.gamma applies only to the objective simpo
                  rule: '!has(self.preference) || self.preference.gamma == 1.0 || self.objective == ''simpo'''
                default:
                  objective: causal-lm
                  schedule: cosine
                  warmupRatio: 0.03
                  weightDecay: 0.0
                  maxGradNorm: 1.0
                  shuffle: true
                  seed: 0
              resources:
                description: Limits on the hardware that the operator may choose.
                properties:
                  gpus:
                    x-kubernetes-int-or-string: true
                    maximum: 65536
                    minimum: 0
                    x-kubernetes-validations:
                    - rule: type(self) == int || self == 'auto'
                      message: must be auto or an integer
                    default: auto
                    description: The total number of GPUs. auto takes the fewest that fit, in whole nodes if it needs several.
                      0 trains on CPU.
                  vendor:
                    default: any
                    description: The GPU vendor.
                    enum:
                    - any
                    - nvidia
                    - amd
                    type: string
                  gpuModels:
                    items:
                      maxLength: 128
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                    description: Acceptable GPU models, such as H100 or MI300X, in order of preference.
                  nodes:
                    maximum: 8192
                    minimum: 1
                    type: integer
                    description: The number of nodes. By default, the fewest that provide the GPUs.
                type: object
                x-kubernetes-validations:
                - message: gpus is a total, and must be a multiple of nodes
                  rule: type(self.gpus) == string || !has(self.nodes) || self.gpus % self.nodes == 0
                - message: 'gpus: 0 trains on CPU, so leave vendor and gpuModels out'
                  rule: type(self.gpus) == string || self.gpus > 0 || self.vendor == 'any' && (!has(self.gpuModels) || size(self.gpuModels)
                    == 0)
                default:
                  gpus: auto
                  vendor: any
              runtime:
                description: Overrides for choices that the operator otherwise makes.
                properties:
                  attention:
                    default: auto
                    description: The attention kernel. auto takes the fastest that passes the start-up check. A named one
                      never falls back.
                    enum:
                    - auto
                    - flash_attention_4
                    - flash_attention_3
                    - flash_attention_2
                    - sdpa
                    - eager
                    type: string
                  precision:
                    default: auto
                    description: The floating-point type of the forward and backward passes. auto takes bf16 where the GPU
                      has it. On older GPUs it takes fp16, and moves to fp32 if the model overflows that. Trained weights
                      and optimizer state are always fp32.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  packing:
                    default: auto
                    description: Pack several examples into one sequence, without padding. auto packs if that gives the model
                      the same result. With always, the job fails if it does not.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  contextParallel:
                    x-kubernetes-int-or-string: true
                    maximum: 1024
                    minimum: 1
                    x-kubernetes-validations:
                    - rule: type(self) == int || self == 'auto'
                      message: must be auto or an integer
                    default: auto
                    description: The number of ranks over which each sequence is split. auto splits only if the longest does
                      not fit otherwise.
                  activationCheckpointing:
                    default: auto
                    description: Recompute activations in the backward pass to save memory. auto recomputes only the blocks
                      that it must.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  compile:
                    default: false
                    description: Run each block through torch.compile. It adds about a minute at the start, and needs a compiler
                      in the image.
                    type: boolean
                  fsdpWrap:
                    default: []
                    description: The names of the module classes that FSDP wraps as units. When empty, the model's blocks
                      are detected.
                    items:
                      maxLength: 128
                      minLength: 1
                      type: string
                    maxItems: 32
                    type: array
                  disabledPatches:
                    default: []
                    description: Model patches to turn off. Each works around a fault in transformers or torch.
                    items:
                      enum:
                      - nemotron-h-flash-attention
                      - rocm-sdpa-no-flash
                      - recurrent-state-per-document
                      - esm-token-dropout-per-document
                      - rope-length-per-document
                      type: string
                    maxItems: 32
                    type: array
                type: object
                x-kubernetes-validations:
                - message: flash attention needs precision bf16 or fp16
                  rule: self.precision != 'fp32' || !self.attention.startsWith('flash')
                default:
                  attention: auto
                  precision: auto
                  packing: auto
                  contextParallel: auto
                  activationCheckpointing: auto
                  compile: false
                  fsdpWrap: []
                  disabledPatches: []
              checkpoint:
                description: 'When to save a checkpoint: after a number of steps or of minutes, whichever comes first.'
                properties:
                  everySteps:
                    default: 500
                    description: Steps between checkpoints.
                    minimum: 1
                    type: integer
                  everyMinutes:
                    default: 30
                    description: Minutes between checkpoints.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  keep:
                    default: 2
                    description: How many complete checkpoints to keep. With output.select best, the best one is kept as well.
                    minimum: 1
                    type: integer
                type: object
                default:
                  everySteps: 500
                  everyMinutes: 30.0
                  keep: 2
              monitoring:
                description: What is measured during training, and where else it is sent.
                properties:
                  evalEverySteps:
                    minimum: 1
                    type: integer
                    description: Steps between evaluations on the held-out rows. By default, a quarter of the run.
                  trackers:
                    default: []
                    description: Experiment trackers, each configured by its own environment variables in spec.pod.env.
                    items:
                      enum:
                      - tensorboard
                      - mlflow
                      - wandb
                      type: string
                    maxItems: 3
                    type: array
                type: object
                default:
                  trackers: []
              suspend:
                default: false
                description: Save a checkpoint and free the GPUs. Set it to false to resume.
                type: boolean
              stop:
                default: false
                description: End the run at its current step, export it and succeed. A suspended job starts once more to do
                  that.
                type: boolean
              maxRestarts:
                default: 3
                description: How many crashes are retried. The count starts again after an hour of training that saved a checkpoint.
                  Lost nodes and evictions are not counted, except evictions for a full disk.
                maximum: 1000
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Save a checkpoint and fail the job this many seconds after it was created or last resumed.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: Delete the job this many seconds after it ends. Its output is kept.
              pod:
                description: Settings for the prepare and trainer pods.
                properties:
                  labels:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    default: {}
                    description: Labels for the pods. Kueue's labels are put on the Job instead.
                    maxProperties: 64
                    type: object
                  annotations:
                    additionalProperties:
                      maxLength: 32768
                      type: string
                    default: {}
                    description: Annotations for the pods.
                    maxProperties: 64
                    type: object
                  env:
                    default: []
                    description: Environment variables, such as HF_TOKEN from a Secret.
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                        value:
                          maxLength: 32768
                          type: string
                          description: 'Its value, taken literally: $(NAME) is not expanded.'
                        valueFrom:
                          description: 'Where the value comes from: a Secret, a ConfigMap or the pod.'
                          properties:
                            secretKeyRef:
                              description: One key of an object in the job's namespace.
                              properties:
                                name:
                                  description: The object's name.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                optional:
                                  type: boolean
                                  description: Start even if it does not exist.
                                key:
                                  description: The key.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              - key
                              type: object
                            configMapKeyRef:
                              description: One key of an object in the job's namespace.
                              properties:
                                name:
                                  description: The object's name.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                optional:
                                  type: boolean
                                  description: Start even if it does not exist.
                                key:
                                  description: The key.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              - key
                              type: object
                            fieldRef:
                              description: A field of the pod.
                              properties:
                                fieldPath:
                                  description: Its path, such as spec.nodeName.
                                  maxLength: 1024
                                  minLength: 1
                                  type: string
                              required:
                              - fieldPath
                              type: object
                          type: object
                      required:
                      - name
                      type: object
                    maxItems: 128
                    type: array
                  envFrom:
                    default: []
                    description: Secrets and ConfigMaps whose keys all become variables.
                    items:
                      properties:
                        prefix:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A prefix for each variable's name.
                        secretRef:
                          description: An object in the job's namespace.
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                            optional:
                              type: boolean
                              description: Start even if it does not exist.
                          required:
                          - name
                          type: object
                        configMapRef:
                          description: An object in the job's namespace.
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                            optional:
                              type: boolean
                              description: Start even if it does not exist.
                          required:
                          - name
                          type: object
                      type: object
                    maxItems: 32
                    type: array
                  nodeSelector:
                    additionalProperties:
                      maxLength: 63
                      type: string
                    default: {}
                    description: Labels that the nodes must have.
                    maxProperties: 64
                    type: object
                  tolerations:
                    default: []
                    description: Tolerations for the pods, besides those for GPU taints.
                    items:
                      properties:
                        key:
                          maxLength: 317
                          type: string
                          description: The taint's key. Empty, with Exists, matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Equal by default.
                        value:
                          maxLength: 63
                          type: string
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. Empty matches all.
                        tolerationSeconds:
                          type: integer
                          description: How many seconds a pod stays on a node after a NoExecute taint is added.
                      type: object
                    maxItems: 64
                    type: array
                  volumes:
                    default: []
                    description: Extra volumes. Those that a pvc:// or configmap:// URI names are mounted automatically.
                    items:
                      properties:
                        name:
                          description: The name that volumeMounts uses.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        persistentVolumeClaim:
                          description: A PersistentVolumeClaim.
                          properties:
                            claimName:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                            readOnly:
                              type: boolean
                              description: Attach it read-only.
                          required:
                          - claimName
                          type: object
                        configMap:
                          description: A ConfigMap's keys as files.
                          properties:
                            items:
                              items:
                                properties:
                                  key:
                                    description: The key.
                                    maxLength: 253
                                    minLength: 1
                                    type: string
                                  path:
                                    description: The relative path of the file that holds its value.
                                    maxLength: 1024
                                    minLength: 1
                                    type: string
                                required:
                                - key
                                - path
                                type: object
                              maxItems: 64
                              type: array
                              description: The keys to mount. By default, all of them.
                            defaultMode:
                              maximum: 511
                              minimum: 0
                              type: integer
                              description: The files' permission bits.
                            optional:
                              type: boolean
                              description: Start even if it does not exist.
                            name:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - name
                          type: object
                        secret:
                          description: A Secret's keys as files.
                          properties:
                            items:
                              items:
                                properties:
                                  key:
                                    description: The key.
                                    maxLength: 253
                                    minLength: 1
                                    type: string
                                  path:
                                    description: The relative path of the file that holds its value.
                                    maxLength: 1024
                                    minLength: 1
                                    type: string
                                required:
                                - key
                                - path
                                type: object
                              maxItems: 64
                              type: array
                              description: The keys to mount. By default, all of them.
                            defaultMode:
                              maximum: 511
                              minimum: 0
                              type: integer
                              description: The files' permission bits.
                            optional:
                              type: boolean
                              description: Start even if it does not exist.
                            secretName:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                          required:
                          - secretName
                          type: object
                        emptyDir:
                          description: A temporary folder that is deleted with the pod.
                          properties:
                            medium:
                              enum:
                              - ''
                              - Memory
                              type: string
                              description: Memory, or empty for the node's disk.
                            sizeLimit:
                              x-kubernetes-int-or-string: true
                              maxLength: 32
                              pattern: ^[0-9]+(\.[0-9]+)?(m|k|[MGTPE]|[KMGTPE]i)?$
                              description: The volume's size limit.
                          type: object
                        csi:
                          description: An inline volume of a CSI driver, such as a mounted bucket with a model or data. Most
                            cannot hold an output.
                          properties:
                            driver:
                              description: The driver's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                            readOnly:
                              type: boolean
                              description: Attach it read-only.
                            volumeAttributes:
                              additionalProperties:
                                maxLength: 1024
                                minLength: 1
                                type: string
                              maxProperties: 32
                              type: object
                              description: The driver's own settings.
                            nodePublishSecretRef:
                              description: An object in the job's namespace.
                              properties:
                                name:
                                  description: The object's name.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              type: object
                          required:
                          - driver
                          type: object
                        hostPath:
                          description: A folder of the node. Refused unless the chart's security.allowedHostPaths covers it.
                          properties:
                            path:
                              description: Its path.
                              maxLength: 1024
                              minLength: 1
                              type: string
                            type:
                              maxLength: 63
                              type: string
                              description: The type that the path must have, such as Directory.
                          required:
                          - path
                          type: object
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: give exactly one of persistentVolumeClaim, configMap, secret, emptyDir, csi, hostPath
                        rule: '[has(self.persistentVolumeClaim), has(self.configMap), has(self.secret), has(self.emptyDir),
                          has(self.csi), has(self.hostPath)].exists_one(x, x)'
                    maxItems: 32
                    type: array
                  volumeMounts:
                    default: []
                    description: Where the extra volumes are mounted.
                    items:
                      properties:
                        name:
                          description: The name of an entry in spec.pod.volumes.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        mountPath:
                          description: The path in the container.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        subPath:
                          maxLength: 1024
                          minLength: 1
                          type: string
                          description: Mount only this folder or file of the volume.
                        readOnly:
                          type: boolean
                          description: Mount it read-only.
                      required:
                      - name
                      - mountPath
                      type: object
                    maxItems: 32
                    type: array
                  resources:
                    description: Host resources of each trainer pod, in place of the planned ones. GPUs belong in spec.resources.
                    properties:
                      requests:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?(m|k|[MGTPE]|[KMGTPE]i)?$
                        default: {}
                        description: Resource requests, such as cpu and memory.
                        maxProperties: 16
                        type: object
                      limits:
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          maxLength: 32
                          pattern: ^[0-9]+(\.[0-9]+)?(m|k|[MGTPE]|[KMGTPE]i)?$
                        default: {}
                        description: Resource limits, such as memory and ephemeral-storage.
                        maxProperties: 16
                        type: object
                    type: object
                    default:
                      requests: {}
                      limits: {}
                  image:
                    maxLength: 512
                    minLength: 1
                    type: string
                    description: An image built on a trainer image, in place of the planned one.
                  imagePullSecrets:
                    default: []
                    description: Secrets for pulling the image.
                    items:
                      description: An object in the job's namespace.
                      properties:
                        name:
                          description: The object's name.
                          maxLength: 253
                          minLength: 1
                          type: string
                      required:
                      - name
                      type: object
                    maxItems: 16
                    type: array
                  priorityClassName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The pods' PriorityClass.
                  schedulerName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The trainer pods' scheduler. volcano schedules them as one gang.
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: A ServiceAccount, for cloud identity. Refused unless the chart's security.allowedServiceAccounts
                      names it.
                type: object
                default:
                  labels: {}
                  annotations: {}
                  env: []
                  envFrom: []
                  nodeSelector: {}
                  tolerations: []
                  volumes: []
                  volumeMounts: []
                  resources:
                    limits: {}
                    requests: {}
                  imagePullSecrets: []
            required:
            - model
            - dataset
            - output
            type: object
            x-kubernetes-validations:
            - message: resources.gpus must be a multiple of runtime.contextParallel
              rule: type(self.resources.gpus) == string || type(self.runtime.contextParallel) == string || self.runtime.contextParallel
                < 1 || self.resources.gpus % self.runtime.contextParallel == 0
            - message: flash attention needs a GPU; with resources.gpus 0 set runtime.attention to auto or sdpa
              rule: type(self.resources.gpus) == string || self.resources.gpus > 0 || !self.runtime.attention.startsWith('flash')
            - message: output.select best and training.earlyStoppingPatience need held-out rows; set dataset.evalFraction
                or evalUri
              rule: (self.output.select == 'last' && !has(self.training.earlyStoppingPatience)) || has(self.dataset.evalUri)
                || (has(self.dataset.evalFraction) && self.dataset.evalFraction > 0.0)
            - message: 'model.quantization needs lora, since 4-bit weights cannot be trained; add lora: {}'
              rule: '!has(self.model.quantization) || has(self.lora)'
          status:
            description: What the job is doing, and why.
            properties:
              phase:
                type: string
                description: Pending, Preparing, Queued, Running, Restarting, Suspended, Succeeded or Failed. The last two
                  are final.
              reason:
                type: string
                description: Why the job waits, restarts or has failed. WorseThanBase if it has succeeded with a higher held-out
                  loss.
              message:
                description: The current state, for people to read.
                type: string
              field:
                type: string
                description: The path of the spec field to change, such as spec.dataset.uri.
              conditions:
                description: Standard conditions, for kubectl wait.
                items:
                  properties:
                    type:
                      description: Prepared, Planned, Running, Suspended, Succeeded or Failed.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: The cause, as one CamelCase word.
                      type: string
                    message:
                      description: The cause, for people to read.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      description: The generation of the spec that it refers to.
                      type: integer
                  type: object
                  required:
                  - type
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              observedGeneration:
                description: The generation of the spec that this status refers to.
                type: integer
              startTime:
                format: date-time
                type: string
                description: When the job was first seen or last resumed. The deadline counts from here.
              completionTime:
                format: date-time
                type: string
                description: When the job ended.
              restarts:
                description: Restarts after a crash. These count against spec.maxRestarts.
                type: integer
              restartsForgiven:
                description: Those of the restarts that no longer count, because the job has since trained for an hour and
                  saved.
                type: integer
              disruptions:
                description: Restarts after an eviction, a lost node or a failure to schedule. spec.maxRestarts does not limit
                  these.
                type: integer
              setbacks:
                description: Consecutive attempts that ended without a new checkpoint. The job fails at the chart's maxSetbacks.
                type: integer
              leanerPlans:
                description: The number of GPU OOMs so far. After each, the job gets a plan that needs less memory.
                type: integer
              fp16Overflowed:
                description: Whether the model overflowed fp16. While spec.runtime.precision is auto, later attempts are planned
                  in fp32.
                type: boolean
              avoidedNodes:
                items:
                  type: string
                type: array
                description: The nodes on which a pod could not use its GPUs. Later attempts use other nodes if there are
                  any.
              prepareDiskBytes:
                type: integer
                description: The disk that the prepare pod has asked for, to pass the model on to S3.
              modelCacheUri:
                type: string
                description: 'The model cache: spec.model.cacheUri, or else the chart''s default when the job started.'
              parentUri:
                type: string
                description: The output of the job that spec.model.uri names, once that job has succeeded.
              baseClaims:
                items:
                  type: string
                type: array
                description: Further claims that the pods mount, because they hold the base of the adapter or checkpoint to
                  start from.
              gpuHours:
                type: number
                description: The time for which the job's trainer pods have run, times their GPUs, over all attempts.
              gpuUse:
                description: The GPUs that the job's running pods hold.
                properties:
                  gpus:
                    description: Their number.
                    type: integer
                  countedUntil:
                    description: The time up to which status.gpuHours includes them.
                    format: date-time
                    type: string
                type: object
              facts:
                description: What preparation found.
                properties:
                  model:
                    description: The model's shape, from its config and the headers of its weight files.
                    properties:
                      modelType:
                        description: The `model_type` of its config.
                        type: string
                      commit:
                        type: string
                        description: The commit of a hub model.
                      parameters:
                        description: All parameters, tied ones counted once.
                        type: integer
                      unusedParameters:
                        type: integer
                        description: Those of the parameters that text does not pass through, such as a vision tower's. They
                          are not loaded.
                      largestBlockParameters:
                        description: Parameters of the largest block.
                        type: integer
                      loraWidth:
                        description: Inputs plus outputs, summed over the layers that LoRA adapts. Times the LoRA rank, it
                          is the adapters' size.
                        type: integer
                      layers:
                        description: The number of blocks.
                        type: integer
                      hiddenSize:
                        description: The width of the residual stream.
                        type: integer
                      intermediateSize:
                        description: The feed-forward width that one token passes through, summed over its active experts.
                        type: integer
                      attentionHeads:
                        description: Query heads; 0 for a model without attention.
                        type: integer
                      keyValueHeads:
                        description: Key and value heads.
                        type: integer
                      headSize:
                        description: The size of one head.
                        type: integer
                      vocabularySize:
                        description: Rows of the embedding.
                        type: integer
                      tiedEmbeddings:
                        description: Whether the head shares the embedding's weights.
                        type: boolean
                      contextLength:
                        type: integer
                        description: The longest sequence that the model was built for.
                      attentionDropout:
                        description: Whether attention weights are dropped in training.
                        type: boolean
                      softcap:
                        description: Whether attention scores are capped.
                        type: boolean
                      sinks:
                        description: Whether attention has learned sinks.
                        type: boolean
                      slidingWindow:
                        type: boolean
                        description: True if any layer attends within a sliding window.
                      remoteCode:
                        description: Whether the model's own code will run.
                        type: boolean
                      sublayers:
                        description: What the blocks are made of. It may be absent for a job that was prepared before an upgrade.
                        properties:
                          normWidth:
                            description: The values of one token that pass through a norm, summed over all blocks.
                            type: integer
                          attentionLayers:
                            description: Attention layers, and other layers that mix tokens and are not Mamba.
                            type: integer
                          denseLayers:
                            description: Feed-forward layers without experts.
                            type: integer
                          denseWidth:
                            description: The width of those layers.
                            type: integer
                          activation:
                            description: 'The feed-forward activation: SwiGLU or GeGLU, gpt-oss''s clamped SwiGLU, squared
                              ReLU, or any other.'
                            type: string
                          experts:
                            description: The mixture-of-experts layers.
                            properties:
                              layers:
                                description: The number of such layers.
                                type: integer
                              count:
                                description: The routed experts in each layer.
                                type: integer
                              parameters:
                                description: Parameters of the routed experts of all layers.
                                type: integer
                              perToken:
                                description: The experts to which each token is routed.
                                type: integer
                              width:
                                description: The feed-forward width of one routed expert.
                                type: integer
                              sharedWidth:
                                description: The feed-forward width of the shared experts, which every token passes through.
                                type: integer
                            type: object
                          mamba:
                            description: The Mamba layers.
                            properties:
                              layers:
                                description: The number of such layers.
                                type: integer
                              width:
                                description: The width of the scan's output.
                                type: integer
                              projectionWidth:
                                description: The width of the input projection's output.
                                type: integer
                            type: object
                        type: object
                      adapterRank:
                        type: integer
                        description: The rank of the adapter that a LoRA job goes on training, which holds instead of spec.lora.rank.
                      adapterHasExperts:
                        type: boolean
                        description: True if that adapter adapts experts, which holds instead of spec.lora.experts.
                      nf4Parameters:
                        type: integer
                        description: The parameters that model.quantization holds in 4 bits.
                    type: object
                  data:
                    description: Counts of the training data.
                    properties:
                      format:
                        description: The shape of the rows.
                        type: string
                      rows:
                        description: Rows read.
                        type: integer
                      examples:
                        description: Examples to train on.
                        type: integer
                      dropped:
                        description: Rows that gave no example.
                        type: integer
                      truncated:
                        description: Examples cut at maxLength.
                        type: integer
                      tokens:
                        description: Tokens in the examples.
                        type: integer
                      trainedTokens:
                        description: Tokens that carry a loss.
                        type: integer
                      longest:
                        description: Tokens in the longest example, held-out ones included.
                        type: integer
                      longestComputed:
                        type: integer
                        description: 'For pairs: the same, with each prompt counted once.'
                      medianLength:
                        description: Tokens in the median example.
                        type: integer
                      evalExamples:
                        description: Examples held out for evaluation.
                        type: integer
                      images:
                        description: The images in the data.
                        properties:
                          count:
                            description: Images in the examples to train on.
                            type: integer
                          tokens:
                            description: The tokens that their features replace.
                            type: integer
                          valuesPerToken:
                            description: The most pixel values behind one such token.
                            type: integer
                          towerValues:
                            description: About how many values the tower holds at once, for the largest image.
                            type: integer
                          bidirectional:
                            description: Whether an image's tokens see each other both ways, which rules out context parallelism.
                            type: boolean
                        type: object
                      warnings:
                        description: What was skipped, changed or left out, most important first. `finetune check` lists all
                          of it.
                        items:
                          type: string
                        type: array
                    type: object
                  scratchBytes:
                    type: integer
                    description: The size of the files that each trainer pod copies from S3 to its own disk.
                  output:
                    description: The volume of the output, as preparation found it after writing the model and the examples.
                    properties:
                      freeBytes:
                        description: The space that was free.
                        type: integer
                      checkpoints:
                        description: The complete checkpoints of an earlier attempt at this run.
                        type: integer
                      checkpointBytes:
                        description: The space that the run's checkpoints took, which later ones will reuse.
                        type: integer
                      stepsLeft:
                        type: integer
                        description: The steps after the newest of those checkpoints.
                    type: object
                type: object
              plan:
                description: The hardware and layout chosen for the job, and why.
                properties:
                  vendor:
                    description: The GPU vendor, or cpu.
                    type: string
                  gpu:
                    type: string
                    description: The GPU model, such as H100.
                  architecture:
                    type: string
                    description: The GPU's architecture, such as sm_90 or gfx942.
                  resourceName:
                    type: string
                    description: The extended resource that the pods ask for. Absent on CPU, and for GPUs that are claimed
                      through DRA.
                  image:
                    type: string
                    description: The trainer image.
                  attention:
                    description: The attention kernel that the trainer tries first. status.runtime names the one in use.
                    type: string
                  precision:
                    description: The floating-point type of the forward and backward passes.
                    type: string
                  nodes:
                    description: The number of pods, one on each node.
                    type: integer
                  processesPerNode:
                    description: Ranks in each pod, one for each GPU.
                    type: integer
                  contextParallel:
                    description: 'The context-parallel degree: the number of ranks over which each sequence is split.'
                    type: integer
                  shardSize:
                    description: The size of an FSDP shard group. With more ranks than this, the groups are replicas (HSDP).
                    type: integer
                  microBatchTokens:
                    description: Tokens in one rank's micro-batch, the unit of gradient accumulation. A longer example gets
                      one of its own.
                    type: integer
                  activationCheckpointing:
                    description: Whether activations are recomputed in the backward pass.
                    type: boolean
                  recomputedPercent:
                    type: integer
                    description: The share of each kind of block that activation checkpointing covers, rounded up. Absent
                      if it is all or none.
                  keepGathered:
                    description: Whether FSDP keeps weights and gradients unsharded through a step, so that ranks communicate
                      once a step.
                    type: boolean
                  estimatedMemoryBytes:
                    type: integer
                    description: The estimated peak memory of one rank's tensors.
                  peakTflops:
                    type: number
                    description: One GPU's peak dense 16-bit TFLOP/s, for MFU. Absent if it is not known.
                  pool:
                    type: string
                    description: The ID of the chosen pool, which is a group of nodes with the same hardware.
                  domain:
                    type: string
                    description: The zone and NVLink domain to which a plan on several nodes is pinned.
                  network:
                    type: string
                    description: What joins the nodes of a plan on several. rdma stands for InfiniBand, RoCE, EFA and NVLink.
                  estimate:
                    description: A rough estimate of the training steps, from the GPU's peak speed. Loading, evaluation and
                      saving come on top.
                    properties:
                      seconds:
                        description: The time that the steps take.
                        type: integer
                      gpuHours:
                        description: That time on all of the plan's GPUs.
                        type: number
                      basis:
                        description: What the estimate assumes.
                        type: string
                    type: object
                  storage:
                    description: The space that the run needs in its output, besides the downloaded model and the tokenized
                      data.
                    properties:
                      totalBytes:
                        description: The most that checkpoints and the export take together.
                        type: integer
                      checkpoints:
                        description: The most checkpoints that exist at once, including one that is being written.
                        type: integer
                      checkpointBytes:
                        description: The size of one checkpoint.
                        type: integer
                      exportBytes:
                        description: The size of the export, with merged/.
                        type: integer
                    type: object
                  stopSeconds:
                    type: integer
                    description: A rough estimate of the time that the pods need to finish a step and save it, once they are
                      told to stop.
                  pod:
                    description: The scheduling constraints and resource requests that put the pods on the chosen nodes.
                    properties:
                      matchExpressions:
                        description: One term of required node affinity.
                        items:
                          description: A condition on a node's labels, as in node affinity.
                          properties:
                            key:
                              description: The label.
                              type: string
                            operator:
                              description: How the label relates to the values.
                              type: string
                            values:
                              items:
                                type: string
                              type: array
                              description: The values to compare with.
                          type: object
                        type: array
                      tolerations:
                        description: Tolerations for the taints of GPU nodes, added to those in spec.pod.
                        items:
                          description: A taint of GPU nodes that the pods tolerate.
                          properties:
                            key:
                              description: The taint's key.
                              type: string
                            operator:
                              description: Whether the taint's value has to match.
                              type: string
                            value:
                              type: string
                              description: The taint's value.
                            effect:
                              type: string
                              description: The taint's effect; any when absent.
                          type: object
                        type: array
                      runtimeClassName:
                        type: string
                        description: The vendor's runtime class, where the chart names one.
                      cpu:
                        type: string
                        description: The CPU request.
                      memory:
                        type: string
                        description: The host memory request.
                      ephemeralStorage:
                        type: string
                        description: The request for the node's disk, where files are copied from S3.
                      limits:
                        additionalProperties:
                          type: string
                        type: object
                        description: The limits that a ResourceQuota or LimitRange of the namespace makes necessary.
                      graceSeconds:
                        type: integer
                        description: The time from SIGTERM to SIGKILL.
                      gpuClaim:
                        description: Devices that each pod claims through Dynamic Resource Allocation (DRA).
                        properties:
                          deviceClassName:
                            description: The DeviceClass.
                            type: string
                          count:
                            description: The number of devices.
                            type: integer
                          selector:
                            type: string
                            description: A CEL expression that each device satisfies.
                        type: object
                      networkResources:
                        additionalProperties:
                          type: string
                        type: object
                        description: The RDMA or EFA devices of each pod, and any other resources that the chart's network
                          names.
                      networkName:
                        type: string
                        description: The entry of the chart's gpus.networks that applies to the pods.
                      sharedLabels:
                        items:
                          type: string
                        type: array
                        description: Node labels, such as the zone, whose value the scheduler chooses and all pods share.
                      computeDomain:
                        type: boolean
                        description: Whether NVLink joins the nodes, so that the pods need a ComputeDomain.
                      topologyAware:
                        type: boolean
                        description: Whether Kueue's topology-aware scheduling assigns the nodes.
                    type: object
                  reasons:
                    description: Why each choice was made, and the warnings.
                    items:
                      type: string
                    type: array
                  warnings:
                    items:
                      description: A risk that the job runs with this plan. Each is also posted as an Event.
                      properties:
                        reason:
                          description: 'The risk, as one CamelCase word: NoFastNetwork, LowDiskSpace or ShortGracePeriod.'
                          type: string
                        message:
                          description: What may happen, and what to do.
                          type: string
                      type: object
                    type: array
                    description: The risks that the job runs with this plan.
                type: object
              attempt:
                description: The latest attempt, which is one run of the prepare pod or of the trainer pods.
                properties:
                  stage:
                    description: prepare or train.
                    type: string
                  number:
                    description: The attempt's number, which counts from 1 in each stage.
                    type: integer
                  name:
                    description: The name of the prepare pod, or of the trainer pods' Job.
                    type: string
                  uid:
                    description: The UID of that pod or Job.
                    type: string
                  createdAt:
                    description: When it was created.
                    format: date-time
                    type: string
                  checkpointStep:
                    description: The step of the latest checkpoint when the attempt was created.
                    type: integer
                  resumedFromStep:
                    type: integer
                    description: The step of the checkpoint that it resumed from.
                  blockedSince:
                    format: date-time
                    type: string
                    description: Since when status.reason has kept its pods from starting.
                  runningSince:
                    format: date-time
                    type: string
                    description: When all of its pods were first running.
                  steppingSince:
                    format: date-time
                    type: string
                    description: When its rank 0 first reported that it had loaded the model and was taking steps.
                  stoppingSince:
                    format: date-time
                    type: string
                    description: When the first pod stopped.
                  cause:
                    description: Why it stopped. Absent after a success.
                    properties:
                      reason:
                        description: The cause, as one CamelCase word.
                        type: string
                      message:
                        description: What happened, and what to do.
                        type: string
                      field:
                        type: string
                        description: The path of the spec field to change, such as spec.dataset.uri.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      pod:
                        type: string
                        description: The pod in which it happened.
                      unixTime:
                        type: number
                        description: When it happened, in seconds since the Unix epoch.
                      retryAfterSeconds:
                        type: integer
                        description: How long the pod was asked to wait, if a rate limit ended it.
                    type: object
                  endedAt:
                    format: date-time
                    type: string
                    description: When the operator decided why it had ended.
                  retryAt:
                    format: date-time
                    type: string
                    description: The end of the backoff, before which the next attempt does not start.
                type: object
              runtime:
                description: What really ran, after the start-up checks.
                properties:
                  attention:
                    description: The attention kernel in use. torch_varlen is torch's kernel for a whole pack; sdpa is one
                      call an example.
                    type: string
                  patches:
                    description: The patches applied.
                    items:
                      type: string
                    type: array
                  fusedLayers:
                    description: The kinds of layer that run as fused kernels.
                    items:
                      type: string
                    type: array
                  packing:
                    description: Whether examples are laid end to end.
                    type: boolean
                  contextParallel:
                    description: The number of ranks that share each example.
                    type: integer
                  sharedPrefixes:
                    description: Whether a prefix that examples have in common is computed once.
                    type: boolean
                  notes:
                    description: Each fallback from the fastest path, and its cause.
                    items:
                      type: string
                    type: array
                  servingNote:
                    type: string
                    description: Why a server may be unable to take the adapter, and what to serve instead.
                  trackerProblems:
                    items:
                      type: string
                    type: array
                    description: A sentence for each tracker that is off or down, or that lacks some of this attempt's steps.
                  network:
                    description: The network between the nodes, as measured before step 1.
                    properties:
                      transport:
                        description: NCCL's name for it, such as IB, Libfabric or Socket. NVLink inside an NVLink domain,
                          and gloo on CPU.
                        type: string
                      gigabytesPerSecond:
                        description: The bus bandwidth of one all-reduce over all ranks, as nccl-tests defines it.
                        type: number
                      warnings:
                        description: What slows the network down, and the remedy.
                        items:
                          type: string
                        type: array
                    type: object
                type: object
              progress:
                description: The latest step.
                properties:
                  step:
                    description: Steps done.
                    type: integer
                  totalSteps:
                    description: Steps in the whole run.
                    type: integer
                  loss:
                    type: number
                    description: The loss of the latest step.
                  evalLoss:
                    type: number
                    description: The latest loss on held-out rows. Once the run has ended, this and the next two are the exported
                      step's.
                  evalTokenAccuracy:
                    type: number
                    description: The share of the held-out rows' trained tokens that are the model's first choice.
                  evalExactMatch:
                    type: number
                    description: The share of held-out examples in which all are, which greedy decoding would get word for
                      word.
                  evalLossBefore:
                    type: number
                    description: The held-out loss before step 1.
                  evalTokenAccuracyBefore:
                    type: number
                    description: The held-out token accuracy before step 1.
                  evalExactMatchBefore:
                    type: number
                    description: The held-out exact match before step 1.
                  rewardAccuracy:
                    type: number
                    description: The share of the latest step's pairs whose chosen answer has the higher reward.
                  rewardMargin:
                    type: number
                    description: The mean of the chosen answer's reward less the rejected one's, in that step.
                  evalRewardAccuracy:
                    type: number
                    description: The reward accuracy on held-out pairs, at the step of evalLoss.
                  evalRewardMargin:
                    type: number
                    description: The reward margin on those pairs.
                  evalRewardAccuracyBefore:
                    type: number
                    description: The held-out reward accuracy before step 1. It is 0 with dpo, whose rewards all start as
                      ties.
                  evalRewardMarginBefore:
                    type: number
                    description: The held-out reward margin before step 1.
                  referencePercent:
                    type: integer
                    description: 'While dpo scores the pairs with the model that it starts from: how much of that is done.'
                  metrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The objective's own metrics in the latest step, by their names in metrics.jsonl.
                  evalMetrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The held-out metrics beside the loss, at the step of evalLoss.
                  evalMetricsBefore:
                    additionalProperties:
                      type: number
                    type: object
                    description: The held-out metrics beside the loss, before step 1.
                  bestMetric:
                    description: 'The held-out metric that decides `select: best`, early stopping and the verdict. If absent,
                      it is evalLoss.'
                    properties:
                      name:
                        description: Its name in metrics.jsonl, which starts with eval.
                        type: string
                      higherIsBetter:
                        description: False for a loss, and true for an accuracy or a score.
                        type: boolean
                    type: object
                  scoring:
                    description: The pass over the examples that the objective is making before step 1.
                    properties:
                      description:
                        description: What is being scored.
                        type: string
                      percent:
                        description: How much of that is done.
                        type: integer
                    type: object
                  tokensPerSecond:
                    type: number
                    description: Throughput over all ranks.
                  secondsLeft:
                    type: integer
                    description: The estimated time to the last step.
                  endedBy:
                    type: string
                    description: stop or earlyStoppingPatience, if that field ended the run before its last step.
                  exportedStep:
                    type: integer
                    description: The step whose weights were exported.
                type: object
              checkpoint:
                description: The latest complete checkpoint.
                properties:
                  step:
                    description: The step that it holds.
                    type: integer
                  path:
                    description: Its folder, relative to the output.
                    type: string
                type: object
              failure:
                description: The root cause of the latest failed attempt. It is kept after the pods are gone.
                properties:
                  reason:
                    description: The cause, as one CamelCase word.
                    type: string
                  message:
                    description: What happened, and what to do.
                    type: string
                  field:
                    type: string
                    description: The path of the spec field to change, such as spec.dataset.uri.
                  rank:
                    type: integer
                    description: The rank that failed first.
                  pod:
                    type: string
                    description: The pod in which it happened.
                  unixTime:
                    type: number
                    description: When it happened, in seconds since the Unix epoch.
                  retryAfterSeconds:
                    type: integer
                    description: How long the pod was asked to wait, if a rate limit ended it.
                type: object
              modelUri:
                type: string
                description: Where the tuned model is, once the job has succeeded.
              summary:
                description: Short texts for the columns of kubectl get.
                properties:
                  gpus:
                    type: string
                    description: The hardware, such as 16xH100.
                  step:
                    type: string
                    description: Steps done and steps in all, such as 120/500.
                  loss:
                    type: string
                    description: The latest loss, rounded.
                  timeLeft:
                    type: string
                    description: The estimated time to the last step, such as 1h05m.
                  tokensPerSecond:
                    type: string
                    description: Throughput, rounded.
                type: object
            type: object
        x-kubernetes-validations:
        - rule: 'has(self.spec.model) ? has(oldSelf.spec.model) && self.spec.model == oldSelf.spec.model : !(has(oldSelf.spec.model))'
          message: model cannot change; create a new job with its own output
          fieldPath: .spec.model
        - rule: 'has(self.spec.dataset) ? has(oldSelf.spec.dataset) && self.spec.dataset == oldSelf.spec.dataset : !(has(oldSelf.spec.dataset))'
          message: dataset cannot change; create a new job with its own output
          fieldPath: .spec.dataset
        - rule: 'has(self.spec.output) ? has(oldSelf.spec.output) && self.spec.output == oldSelf.spec.output : !(has(oldSelf.spec.output))'
          message: output cannot change; create a new job with its own output
          fieldPath: .spec.output
        - rule: 'has(self.spec.lora) ? has(oldSelf.spec.lora) && self.spec.lora == oldSelf.spec.lora : !(has(oldSelf.spec.lora))'
          message: lora cannot change; create a new job with its own output
          fieldPath: .spec.lora
        - rule: 'has(self.spec.training) ? has(oldSelf.spec.training) && self.spec.training == oldSelf.spec.training : !(has(oldSelf.spec.training))'
          message: training cannot change; create a new job with its own output
          fieldPath: .spec.training
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase in [''Pending'', ''Suspended'']
            || (has(self.spec.resources) ? has(oldSelf.spec.resources) && self.spec.resources == oldSelf.spec.resources :
            !(has(oldSelf.spec.resources)))'
          message: resources can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.resources
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase in [''Pending'', ''Suspended'']
            || (has(self.spec.runtime) ? has(oldSelf.spec.runtime) && self.spec.runtime == oldSelf.spec.runtime : !(has(oldSelf.spec.runtime)))'
          message: runtime can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.runtime
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase in [''Pending'', ''Suspended'']
            || (has(self.spec.pod) ? has(oldSelf.spec.pod) && self.spec.pod == oldSelf.spec.pod : !(has(oldSelf.spec.pod)))'
          message: pod can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.pod
