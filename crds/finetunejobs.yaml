# Generated from crds/finetune_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.finetune.dev
  annotations:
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
    - name: Reward
      type: string
      jsonPath: .status.summary.reward
      priority: 0
    - name: Loss
      type: string
      jsonPath: .status.summary.loss
      priority: 0
    - name: Score
      type: string
      jsonPath: .status.summary.score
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
    - name: Submitter
      type: string
      jsonPath: .status.submitter
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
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
                    description: 'The location of a model, a PEFT adapter, a job''s output or one of its checkpoints: hf://owner/name,
                      oci://registry/repository:tag, pvc://claim/path, s3://bucket/key or a path. With job://name, this job
                      waits for that job in the same namespace, and starts from its output.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|job|oci)://[^/]'')'
                      message: use hf://, pvc://, s3://, job://, oci:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                    - rule: '!self.startsWith(''oci://'') || self.matches(r''^oci://(?:[a-zA-Z0-9](?:[-a-zA-Z0-9.]*[a-zA-Z0-9])?|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*(?:/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*)*(?::[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127}|(?::[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127})?@sha256:[0-9a-f]{64})$'')'
                      message: write oci://registry/repository:tag or oci://registry/repository@sha256:..., with a lower-case
                        repository
                  revision:
                    default: main
                    description: The branch, tag or commit of an hf:// model. It is resolved to a commit once, and the job
                      keeps using that commit.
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
                    description: A pvc:// or s3:// folder that jobs share, so that an hf:// or oci:// model is downloaded
                      only once.
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(pvc|s3)://[^/]'')'
                      message: use pvc://, s3:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                  chatTemplate:
                    maxLength: 49152
                    minLength: 1
                    type: string
                    description: 'The chat template to train and export with, instead of the model''s own: the name alpaca
                      or chatml, the address of a model or of a .jinja file, or the template''s text.'
                  configOverrides:
                    maxProperties: 64
                    type: object
                    description: Values to merge into the model's config.json, such as rope_parameters for a longer context.
                      The model is planned, trained and exported with them. As JSON they may take 16 KiB.
                    x-kubernetes-preserve-unknown-fields: true
                  specialTokens:
                    items:
                      maxLength: 128
                      minLength: 1
                      pattern: \S
                      type: string
                    maxItems: 1024
                    type: array
                    description: Strings to add to the tokenizer as one token each. Their embeddings are trained, also with
                      LoRA, and exported.
                  maxImagePixels:
                    maximum: 64000000
                    minimum: 1
                    type: integer
                    description: The maximum number of pixels in an image. Larger images are scaled down, and the exported
                      processor gets the same limit. By default the model's own processor decides.
                  quantization:
                    enum:
                    - nf4
                    - int8
                    type: string
                    description: Quantize the frozen base model's weights. With nf4 (QLoRA) they take less than a third of
                      the memory, and with int8 about half. It requires spec.lora.
                required:
                - uri
                type: object
              teacher:
                description: The model that the objective distillation imitates. It must have the same tokens as spec.model.
                properties:
                  uri:
                    description: The location of the model, in any form that model.uri takes.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: '!self.startsWith(''oci://'') || self.matches(r''^oci://(?:[a-zA-Z0-9](?:[-a-zA-Z0-9.]*[a-zA-Z0-9])?|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*(?:/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*)*(?::[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127}|(?::[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127})?@sha256:[0-9a-f]{64})$'')'
                      message: write oci://registry/repository:tag or oci://registry/repository@sha256:..., with a lower-case
                        repository
                  revision:
                    default: main
                    description: The branch, tag or commit of an hf:// model. It is resolved to a commit once.
                    maxLength: 256
                    minLength: 1
                    type: string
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
                              description: The column that becomes the user's turn. If answers are sampled, it needs no completion.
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
                              description: The column that holds plain text, all of which is trained or classified.
                            chosen:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds the preferred answer of a preference pair. If prompt is not
                                set, it holds the whole chat.
                            rejected:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds the rejected answer of a preference pair.
                            images:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds a row's image or images. By default, the column named images,
                                image or image_url.
                            answer:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column with which built-in graders compare the model's answer. By default,
                                the column named answer, or else the row's own last answer.
                            label:
                              maxLength: 256
                              minLength: 1
                              type: string
                              description: The column that holds a row's class, or a list of its classes, for the objective
                                classification.
                          type: object
                          x-kubernetes-validations:
                          - message: prompt and completion go together
                            rule: has(self.prompt) || !has(self.completion)
                          - message: chosen and rejected go together
                            rule: has(self.chosen) == has(self.rejected)
                          - message: name either prompt and completion, or messages, or text, or chosen and rejected
                            rule: '[has(self.completion) || (has(self.prompt) && !has(self.chosen)), has(self.messages), has(self.text),
                              has(self.chosen)].filter(x, x).size() in (has(self.images) || has(self.answer) || has(self.label)
                              ? [0, 1] : [1])'
                        subset:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The name of a config in the dataset card.
                        split:
                          maxLength: 256
                          minLength: 1
                          type: string
                          description: The split to train on, or a slice of it.
                        maxRows:
                          minimum: 1
                          type: integer
                          description: The maximum number of rows to read. They are taken from the start of the data.
                        system:
                          maxLength: 16384
                          minLength: 1
                          type: string
                          description: The system prompt for chats that have none.
                        repeat:
                          default: 1
                          description: How many times the source's rows are trained in each epoch. A fractional part selects
                            that fraction of the rows, chosen by the seed. Held-out rows are removed first.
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
                    description: Which columns hold the examples. By default they are detected.
                    properties:
                      prompt:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that becomes the user's turn. If answers are sampled, it needs no completion.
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
                        description: The column that holds plain text, all of which is trained or classified.
                      chosen:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds the preferred answer of a preference pair. If prompt is not set,
                          it holds the whole chat.
                      rejected:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds the rejected answer of a preference pair.
                      images:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds a row's image or images. By default, the column named images, image
                          or image_url.
                      answer:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column with which built-in graders compare the model's answer. By default, the column
                          named answer, or else the row's own last answer.
                      label:
                        maxLength: 256
                        minLength: 1
                        type: string
                        description: The column that holds a row's class, or a list of its classes, for the objective classification.
                    type: object
                    x-kubernetes-validations:
                    - message: prompt and completion go together
                      rule: has(self.prompt) || !has(self.completion)
                    - message: chosen and rejected go together
                      rule: has(self.chosen) == has(self.rejected)
                    - message: name either prompt and completion, or messages, or text, or chosen and rejected
                      rule: '[has(self.completion) || (has(self.prompt) && !has(self.chosen)), has(self.messages), has(self.text),
                        has(self.chosen)].filter(x, x).size() in (has(self.images) || has(self.answer) || has(self.label)
                        ? [0, 1] : [1])'
                  subset:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: The name of a config in the dataset card. For a dataset without a card it names a subfolder,
                      and for a workbook it names a sheet.
                  split:
                    maxLength: 256
                    minLength: 1
                    type: string
                    description: The split to train on, or a slice as the datasets library reads it, such as train[:20%].
                      By default it is train, if a dataset card or save_to_disk declares splits.
                  trainOn:
                    default: answers
                    description: 'Which tokens of a chat are trained: those of every answer, those of the last answer, or
                      all of them. It applies to causal-lm, and to distillation without onPolicy.'
                    enum:
                    - answers
                    - last
                    - all
                    type: string
                  maxRows:
                    minimum: 1
                    type: integer
                    description: The maximum number of rows to read. They are taken from the start of the data.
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
                    description: 'What may be left out of the examples: reasoning, tools, images, longRows, system, openingTurns,
                      endTokens, unknownTokens, or the name of a column or of a message''s field. A job that would omit anything
                      else is refused, and the error names the value to add here.'
                  maxBadRows:
                    default: 0
                    description: How many unreadable rows may be skipped. The job fails if there are more.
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
                    description: Which step to export. last exports the final step, and best exports the step with the lowest
                      held-out loss or, with graders, the highest score.
                    enum:
                    - last
                    - best
                    type: string
                  publish:
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 8
                    type: array
                    description: 'Where to send the tuned model once it is exported and checked: oci://registry/repository:tag
                      or hf://owner/name. An address may be added after the job has succeeded.'
                    x-kubernetes-list-type: set
                    x-kubernetes-validations:
                    - rule: self.all(target, target.matches(r'^(?:oci://(?:[a-zA-Z0-9](?:[-a-zA-Z0-9.]*[a-zA-Z0-9])?|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*(?:/[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*)*:[a-zA-Z0-9_][-a-zA-Z0-9._]{0,127}|hf://[a-zA-Z0-9_](?:[-a-zA-Z0-9._]{0,94}[a-zA-Z0-9_])?/[a-zA-Z0-9_](?:[-a-zA-Z0-9._]{0,94}[a-zA-Z0-9_])?)$'))
                      message: write oci://registry/repository:tag, with a lower-case repository and no digest, or hf://owner/name
                  overwritePublished:
                    default: false
                    description: Publish even to a tag or a hub repository that holds something else.
                    type: boolean
                  publishIfWorse:
                    default: false
                    description: Publish even a result that is worse than its base on the held-out rows.
                    type: boolean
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
                    description: The layers to adapt, each given by its full name or a suffix such as q_proj. By default,
                      all linear layers except the head.
                  targetPattern:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A regular expression that matches the whole name of each layer to adapt, instead of targetModules.
                      It means what a string in PEFT's target_modules means.
                  trainModules:
                    items:
                      maxLength: 256
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: Modules to train in full beside the adapters, each given by the end of its name, such as
                      embed_tokens. PEFT calls them modules_to_save.
                  dropout:
                    default: 0
                    description: The dropout probability for each adapter's input.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  experts:
                    default: false
                    description: Also adapt the fused experts of a mixture-of-experts model, which hold most of its weights.
                    type: boolean
                type: object
                x-kubernetes-validations:
                - message: PEFT has no dropout for adapters on experts; remove dropout or experts
                  rule: '!self.experts || self.dropout == 0.0'
                - message: set targetModules or targetPattern, not both
                  rule: '!(has(self.targetModules) && has(self.targetPattern))'
              training:
                description: The objective, duration, batch size and optimizer. The result depends on these and not on the
                  hardware.
                properties:
                  objective:
                    default: causal-lm
                    description: causal-lm predicts the next token; masked-lm predicts masked tokens, for encoders such as
                      ESM. dpo, simpo and orpo train on pairs of a chosen and a rejected answer. grpo samples answers to prompts,
                      and trains on the rewards that graders give them. distillation imitates the next-token distributions
                      of spec.teacher. classification predicts a row's label, and reward gives a higher score to a pair's
                      chosen answer.
                    enum:
                    - causal-lm
                    - masked-lm
                    - dpo
                    - simpo
                    - orpo
                    - grpo
                    - distillation
                    - classification
                    - reward
                    type: string
                  preference:
                    description: The loss of the objectives dpo, simpo and orpo.
                    properties:
                      beta:
                        exclusiveMinimum: true
                        type: number
                        description: The beta of the loss. With dpo and simpo it scales the difference between the two answers,
                          and with orpo it is the weight of the odds-ratio term. By default 0.1, or 2 with simpo.
                        minimum: 0
                      loss:
                        default: sigmoid
                        description: The variant of the DPO loss.
                        enum:
                        - sigmoid
                        - ipo
                        - hinge
                        type: string
                      gamma:
                        default: 1
                        description: SimPO's target reward margin.
                        minimum: 0
                        type: number
                      nllWeight:
                        default: 0
                        description: 'The weight of an additional loss term: the mean negative log-likelihood of the chosen
                          answers'' tokens in the step.'
                        minimum: 0
                        type: number
                    type: object
                  reinforcement:
                    description: The advantages and the loss of the objective grpo.
                    properties:
                      groupSize:
                        default: 8
                        description: The number of answers that are sampled for each prompt.
                        maximum: 1024
                        minimum: 2
                        type: integer
                      scaleRewards:
                        default: true
                        description: Divide each advantage by the standard deviation of its group's rewards.
                        type: boolean
                      kl:
                        default: 0
                        description: The weight of the KL penalty against the model that the run starts from. TRL calls it
                          beta.
                        minimum: 0
                        type: number
                    type: object
                  distillation:
                    description: The loss of the objective distillation.
                    properties:
                      beta:
                        maximum: 1
                        minimum: 0
                        type: number
                        description: Chooses the divergence. 0 is the forward KL(teacher || student), 1 is the reverse KL(student
                          || teacher), and a value between them is the generalized Jensen-Shannon divergence. By default 0,
                          or 1 with onPolicy.
                      temperature:
                        default: 1
                        description: Both models' logits are divided by this. The loss is not multiplied by its square.
                        exclusiveMinimum: true
                        maximum: 100
                        type: number
                        minimum: 0
                      onPolicy:
                        default: false
                        description: Train on one answer that the student samples for each prompt, instead of the rows' own
                          answers.
                        type: boolean
                    type: object
                  epochs:
                    exclusiveMinimum: true
                    maximum: 10000
                    type: number
                    description: Passes over the data, which may be a fraction such as 1.5. By default 1, unless maxSteps
                      is set.
                    minimum: 0
                  maxSteps:
                    maximum: 100000000
                    minimum: 0
                    type: integer
                    description: The number of optimizer steps, instead of epochs. The data repeats as often as needed. With
                      0 the job only evaluates the model, and trains and exports nothing.
                  batchSize:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: 'The global batch size: examples in one step, over all ranks. If answers are sampled, it
                      counts prompts. By default 32, unless tokensPerStep is set.'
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
                    description: The maximum number of tokens in one example, or in a pair's prompt plus either answer. Longer
                      examples are truncated on the right, and plain text is split. By default nothing is truncated, and plain
                      text is split at 4096 tokens, or at the model's context length if that is less.
                  truncate:
                    default: true
                    description: Truncate an example that is longer than maxLength. false drops its row instead. Plain text
                      is split either way.
                    type: boolean
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: The peak learning rate. By default 2e-5, or 2e-4 with LoRA. With dpo, simpo, orpo and grpo
                      the default is 1e-6, or 1e-5 with LoRA.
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
                    description: The fraction of steps used for linear warm-up. With w warm-up steps, step k uses k / (w +
                      1) of the peak learning rate.
                    maximum: 1
                    minimum: 0
                    type: number
                  warmupSteps:
                    maximum: 100000000
                    minimum: 0
                    type: integer
                    description: The number of warm-up steps, instead of warmupRatio. As in transformers, step k uses (k -
                      1) / warmupSteps of the peak learning rate.
                  minLearningRateRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The fraction of the peak learning rate to which the cosine or linear schedule decays. By
                      default 0.
                  adam:
                    description: The settings of the AdamW optimizer. The defaults are those of torch and transformers.
                    properties:
                      beta1:
                        default: 0.9
                        description: The decay rate of the gradient's running mean.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      beta2:
                        default: 0.999
                        description: The decay rate of the squared gradient's running mean.
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      epsilon:
                        default: 1.0e-08
                        description: The term that is added to the denominator of each update.
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                    type: object
                  freeze:
                    items:
                      maxLength: 1024
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                    description: Regular expressions for the parameters that are not trained. Each must match a parameter's
                      whole name. It cannot be combined with spec.lora.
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
                    description: The random seed for the order of examples, the choice of held-out rows, LoRA's initial values,
                      dropout and sampled answers.
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  earlyStoppingPatience:
                    minimum: 1
                    type: integer
                    description: End the run after this many consecutive evaluations without a better held-out loss or, with
                      graders, score.
                type: object
                x-kubernetes-validations:
                - message: set epochs or maxSteps, not both
                  rule: '!(has(self.epochs) && has(self.maxSteps))'
                - message: set batchSize or tokensPerStep, not both
                  rule: '!(has(self.batchSize) && has(self.tokensPerStep))'
                - message: set warmupRatio or warmupSteps, not both
                  rule: '!has(self.warmupSteps) || self.warmupRatio == 0.03'
                - message: minLearningRateRatio has no effect with the schedule constant
                  rule: '!has(self.minLearningRateRatio) || self.minLearningRateRatio == 0.0 || self.schedule != ''constant'''
                - message: 'truncate: false has no effect without maxLength'
                  rule: self.truncate || has(self.maxLength)
                - message: preference needs the objective dpo, simpo or orpo
                  rule: '!has(self.preference) || self.objective in [''dpo'', ''simpo'', ''orpo'']'
                - message: preference.loss applies only to the objective dpo
                  rule: '!has(self.preference) || self.preference.loss == ''sigmoid'' || self.objective == ''dpo'''
                - message: preference.gamma applies only to the objective simpo
                  rule: '!has(self.preference) || self.preference.gamma == 1.0 || self.objective == ''simpo'''
                - message: reinforcement needs the objective grpo
                  rule: '!has(self.reinforcement) || self.objective == ''grpo'''
                - message: training.distillation needs the objective distillation
                  rule: '!has(self.distillation) || self.objective == ''distillation'''
                - message: a job cannot know a step's tokens before it samples; set batchSize, which counts prompts
                  rule: '!has(self.tokensPerStep) || !(self.objective == ''grpo'' || (has(self.distillation) && self.distillation.onPolicy))'
                default:
                  objective: causal-lm
                  truncate: true
                  schedule: cosine
                  warmupRatio: 0.03
                  weightDecay: 0.0
                  maxGradNorm: 1.0
                  shuffle: true
                  seed: 0
              graders:
                items:
                  description: One way to score an answer.
                  properties:
                    builtin:
                      enum:
                      - exact-match
                      - contains
                      - number
                      - math
                      - json
                      - regex
                      type: string
                      description: A grader that needs no code. It gives 1 or 0, by comparing the answer with the row's answer
                        column, or else with the row's own last answer.
                    function:
                      maxLength: 256
                      pattern: ^[A-Za-z_][\w.-]*:[A-Za-z_][\w.]*$
                      type: string
                      description: A function in spec.code, written module:name. It has TRL's signature, f(prompts, completions,
                        completion_ids, **columns), and returns a list with a number or None for each completion.
                    model:
                      maxLength: 1024
                      minLength: 1
                      type: string
                      description: A reward model, in any form that model.uri takes, such as job://name. It scores the prompt
                        with its answer.
                    pattern:
                      maxLength: 1024
                      minLength: 1
                      type: string
                      description: The regular expression of builtin regex, in Python's syntax.
                    weight:
                      default: 1
                      description: The factor of this grader's result in an answer's score, which is the weighted sum over
                        all graders.
                      type: number
                    timeoutSeconds:
                      default: 120
                      description: The time limit for one call of the grader.
                      maximum: 3600
                      minimum: 1
                      type: integer
                  type: object
                  x-kubernetes-validations:
                  - message: set one of builtin, function and model
                    rule: '[has(self.builtin), has(self.__function__), has(self.model)].filter(x, x).size() == 1'
                  - message: builtin regex needs a pattern, and no other grader takes one
                    rule: has(self.pattern) == (has(self.builtin) && self.builtin == 'regex')
                maxItems: 16
                minItems: 1
                type: array
                description: How answers are scored. With graders, the model answers each held-out prompt before step 1 and
                  at every evaluation. The mean score is evalScore, which then decides output.select best, early stopping
                  and the verdict. With grpo, an answer's score is also its reward.
              code:
                description: The Python code that holds the job's grader functions. It runs in the job's pods.
                properties:
                  uri:
                    description: A .py file or a folder, at any address that a dataset may have, such as configmap://graders/rewards.py.
                    maxLength: 1024
                    minLength: 1
                    type: string
                    x-kubernetes-validations:
                    - rule: '!self.contains(''://'') || self.matches(''^(hf|pvc|s3|configmap)://[^/]'')'
                      message: use hf://, pvc://, s3://, configmap:// or a plain path
                    - rule: '!self.contains(''://'') || !self.matches(''/[.][.](/|$)'')'
                      message: must not contain '..'
                required:
                - uri
                type: object
              generation:
                description: How the model generates answers, for graders or for training.
                properties:
                  maxNewTokens:
                    default: 256
                    description: The most tokens in one answer, including its end token. A longer answer is truncated, and
                      graded as it is.
                    maximum: 1048576
                    minimum: 1
                    type: integer
                  temperature:
                    default: 1
                    description: The temperature at which answers are sampled for training. Held-out answers are always greedy.
                    exclusiveMinimum: true
                    maximum: 100
                    type: number
                    minimum: 0
                type: object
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
                    description: The total number of GPUs. auto chooses the fewest on which the job fits, and uses whole nodes
                      if it needs more than one. 0 trains on CPU.
                  maxGpus:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: The most GPUs that the job may grow to while they are idle. It starts on `gpus`, and returns
                      to as few when other jobs wait. Each change of size saves a checkpoint and resumes from it. `finetune
                      run` ignores this field.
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
                - message: maxGpus is the most that the job may grow to, and must be at least gpus
                  rule: '!has(self.maxGpus) || type(self.gpus) == string || self.gpus <= self.maxGpus'
                - message: 'gpus: 0 trains on CPU and cannot grow, so leave maxGpus out'
                  rule: '!has(self.maxGpus) || type(self.gpus) == string || self.gpus > 0'
                - message: nodes fixes the job's size, and maxGpus lets it change; remove one of them
                  rule: '!has(self.maxGpus) || !has(self.nodes)'
                default:
                  gpus: auto
                  vendor: any
              runtime:
                description: Overrides for choices that the operator otherwise makes.
                properties:
                  attention:
                    default: auto
                    description: The attention kernel. auto chooses the fastest that passes the start-up check. If you name
                      a kernel, the trainer never falls back to another.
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
                    description: The floating-point type of the forward and backward passes. auto uses bf16 where the GPU
                      supports it. On older GPUs it uses fp16, and switches to fp32 if the model overflows fp16. Trained weights
                      and optimizer state are always fp32. fp8 is bf16 with the large linear layers multiplied in FP8, on
                      GPUs that have it. auto never chooses it.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    - fp8
                    type: string
                  packing:
                    default: auto
                    description: Pack several examples into one sequence, without padding. auto packs them if a start-up check
                      shows that this does not change the model's result. With always, the job fails if that check fails.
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
                    description: 'The context-parallel degree: the number of ranks over which each sequence is split. auto
                      splits sequences only if the longest example would not fit in memory otherwise.'
                  expertParallel:
                    x-kubernetes-int-or-string: true
                    maximum: 1024
                    minimum: 1
                    x-kubernetes-validations:
                    - rule: type(self) == int || self == 'auto'
                      message: must be auto or an integer
                    default: auto
                    description: 'The expert-parallel degree: the number of ranks among which each layer''s experts are divided,
                      in a mixture of experts. auto divides them only if a step is then estimated to be faster, inside a node
                      or over a fast network.'
                  activationCheckpointing:
                    default: auto
                    description: Recompute activations in the backward pass to save memory. auto recomputes only as many blocks
                      as it needs to.
                    enum:
                    - auto
                    - always
                    - never
                    type: string
                  compile:
                    default: false
                    description: Compile each block with torch.compile. This adds about a minute to start-up, and needs a
                      compiler in the image.
                    type: boolean
                  sampler:
                    default: auto
                    description: What generates the answers that are trained. auto takes vLLM where it is installed, fits
                      in memory and gives the trainer's log-probabilities, and otherwise the built-in sampler. With vllm,
                      the job fails instead.
                    enum:
                    - auto
                    - builtin
                    - vllm
                    type: string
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
                    description: Model patches to disable. Each patch works around a bug in transformers or PyTorch.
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
                  expertParallel: auto
                  activationCheckpointing: auto
                  compile: false
                  sampler: auto
                  fsdpWrap: []
                  disabledPatches: []
              checkpoint:
                description: 'When to save a checkpoint: after everySteps steps or everyMinutes minutes, whichever comes first.'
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
                    description: Steps between evaluations on the held-out rows. By default, a quarter of the run's total
                      steps.
                  samplesPerStep:
                    default: 1
                    description: How many of a step's prompts have their sampled answers written to samples.jsonl.
                    maximum: 1000000
                    minimum: 0
                    type: integer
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
                  samplesPerStep: 1
                  trackers: []
              registrySecret:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?$
                type: string
                description: A Secret of the type kubernetes.io/dockerconfigjson, with the logins for the job's oci:// addresses.
                  Only the prepare pod and the publish pods get it.
              suspend:
                default: false
                description: Save a checkpoint and free the GPUs. Set it to false to resume.
                type: boolean
              stop:
                default: false
                description: End the run at its current step, export that step and succeed. A suspended job is started again
                  for the export.
                type: boolean
              maxRestarts:
                default: 3
                description: How many times the job is restarted after a crash. The count is reset after an hour of training
                  that saved a checkpoint. Lost nodes and evictions are not counted, except evictions for a full disk.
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
                                  description: Start the pod even if the object does not exist.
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
                                  description: Start the pod even if the object does not exist.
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
                              description: Start the pod even if the object does not exist.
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
                              description: Start the pod even if the object does not exist.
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
                          description: The taint's key. An empty key with the operator Exists matches all taints.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: Equal (the default) requires the taint's value to match, and Exists accepts any value.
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
                          description: The taint's effect. An empty effect matches all effects.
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
                              description: Attach the volume read-only.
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
                              description: Start the pod even if the object does not exist.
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
                              description: Start the pod even if the object does not exist.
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
                              description: Attach the volume read-only.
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
                          description: A folder on the node. The job is refused unless the chart's security.allowedHostPaths
                            allows the path.
                          properties:
                            path:
                              description: The path on the node.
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
                          description: Mount the volume read-only.
                      required:
                      - name
                      - mountPath
                      type: object
                    maxItems: 32
                    type: array
                  resources:
                    description: The host resources of each trainer pod, which override the planned ones. Request GPUs in
                      spec.resources.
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
                    description: A custom image, built on a trainer image, to use instead of the planned one.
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
                    description: The scheduler for the trainer pods. With volcano, they are gang-scheduled.
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The pods' ServiceAccount, such as one for cloud workload identity. The job is refused unless
                      the chart's security.allowedServiceAccounts lists it.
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
            - message: resources.gpus must be a multiple of runtime.expertParallel
              rule: type(self.resources.gpus) == string || type(self.runtime.expertParallel) == string || self.runtime.expertParallel
                < 1 || self.resources.gpus % self.runtime.expertParallel == 0
            - message: flash attention needs a GPU; with resources.gpus 0 set runtime.attention to auto or sdpa
              rule: type(self.resources.gpus) == string || self.resources.gpus > 0 || !self.runtime.attention.startsWith('flash')
            - message: output.select best and training.earlyStoppingPatience need held-out rows; set dataset.evalFraction
                or evalUri
              rule: (self.output.select == 'last' && !has(self.training.earlyStoppingPatience)) || has(self.dataset.evalUri)
                || (has(self.dataset.evalFraction) && self.dataset.evalFraction > 0.0) || (has(self.training.maxSteps) &&
                self.training.maxSteps == 0)
            - message: graders score the answers to held-out rows; set dataset.evalFraction or evalUri
              rule: '!has(self.graders) || self.training.objective == ''grpo'' || has(self.dataset.evalUri) || (has(self.dataset.evalFraction)
                && self.dataset.evalFraction > 0.0) || (has(self.training.maxSteps) && self.training.maxSteps == 0)'
            - message: 'the objective grpo takes its rewards from graders; add graders: [{builtin: exact-match}]'
              rule: '!(self.training.objective == ''grpo'') || has(self.graders)'
            - message: with dropout, the job would train another model than the one that it samples; remove lora.dropout
              rule: '!(self.training.objective == ''grpo'' || (has(self.training.distillation) && self.training.distillation.onPolicy))
                || !has(self.lora) || self.lora.dropout == 0.0'
            - message: prompt and completion go together in dataset.columns, except with the objective grpo or distillation.onPolicy
              rule: (self.training.objective == 'grpo' || (has(self.training.distillation) && self.training.distillation.onPolicy))
                || ((!has(self.dataset.columns) || !has(self.dataset.columns.prompt) || has(self.dataset.columns.completion)
                || has(self.dataset.columns.chosen)) && (!has(self.dataset.mix) || self.dataset.mix.all(s, !has(s.columns)
                || !has(s.columns.prompt) || has(s.columns.completion) || has(s.columns.chosen))))
            - message: columns.label needs the objective classification
              rule: self.training.objective == 'classification' || ((!has(self.dataset.columns) || !has(self.dataset.columns.label))
                && (!has(self.dataset.mix) || self.dataset.mix.all(s, !has(s.columns) || !has(s.columns.label))))
            - message: dataset.trainOn applies only to the objective causal-lm, and to distillation without onPolicy; remove
                it
              rule: self.dataset.trainOn == 'answers' || (self.training.objective == 'causal-lm' || (self.training.objective
                == 'distillation' && !(self.training.objective == 'grpo' || (has(self.training.distillation) && self.training.distillation.onPolicy))))
            - message: 'the objective distillation needs a model to imitate; add teacher: {uri: ...}'
              rule: '!(self.training.objective == ''distillation'') || has(self.teacher)'
            - message: teacher has no effect without training.objective distillation
              rule: self.training.objective == 'distillation' || !has(self.teacher)
            - message: runtime.sampler vllm needs the objective grpo or distillation.onPolicy; otherwise the built-in sampler
                is used
              rule: self.runtime.sampler != 'vllm' || (self.training.objective == 'grpo' || (has(self.training.distillation)
                && self.training.distillation.onPolicy))
            - message: vLLM cannot hold the same quantized weights as the trainer; set runtime.sampler to auto
              rule: self.runtime.sampler != 'vllm' || !has(self.model.quantization)
            - message: 'generation has no effect without graders; add graders: [{builtin: exact-match}]'
              rule: '!has(self.generation) || has(self.graders) || (self.training.objective == ''grpo'' || (has(self.training.distillation)
                && self.training.distillation.onPolicy))'
            - message: a masked language model, a classifier or a reward model generates no answers to grade; remove graders
              rule: '!has(self.graders) || !(self.training.objective in [''masked-lm'', ''classification'', ''reward''])'
            - message: 'model.quantization needs lora, since quantized weights cannot be trained; add lora: {}'
              rule: '!has(self.model.quantization) || has(self.lora)'
            - message: fp8 would round the quantized weights a second time; remove one of the two settings
              rule: self.runtime.precision != 'fp8' || !has(self.model.quantization)
            - message: this objective compares the log-probabilities of two passes, and fp8's rounding would swamp their difference;
                set runtime.precision to auto
              rule: self.runtime.precision != 'fp8' || !((self.training.objective == 'grpo' || (has(self.training.distillation)
                && self.training.distillation.onPolicy)) || self.training.objective == 'dpo')
            - message: with lora the whole base is frozen; remove training.freeze, and name what to train in lora
              rule: '!(has(self.lora) && has(self.training.freeze))'
            - message: a job of no steps saves no checkpoint to resume at another size; remove resources.maxGpus
              rule: '!has(self.resources.maxGpus) || !has(self.training.maxSteps) || self.training.maxSteps > 0'
            - message: with training.maxSteps 0 the job exports no model; remove output.publish
              rule: '!has(self.output.publish) || size(self.output.publish) == 0 || !has(self.training.maxSteps) || self.training.maxSteps
                != 0'
            - message: vLLM cannot load an adapter with lora.trainModules; set runtime.sampler to auto
              rule: self.runtime.sampler != 'vllm' || !has(self.lora) || !has(self.lora.trainModules)
            - rule: self.model == oldSelf.model
              message: model cannot change; create a new job with its own output
              fieldPath: .model
            - rule: 'has(self.teacher) ? has(oldSelf.teacher) && self.teacher == oldSelf.teacher : !(has(oldSelf.teacher))'
              message: teacher cannot change; create a new job with its own output
              fieldPath: .teacher
            - rule: self.dataset == oldSelf.dataset
              message: dataset cannot change; create a new job with its own output
              fieldPath: .dataset
            - rule: self.output.uri == oldSelf.output.uri
              message: output.uri cannot change; create a new job with its own output
              fieldPath: .output.uri
            - rule: self.output.merged == oldSelf.output.merged
              message: output.merged cannot change; create a new job with its own output
              fieldPath: .output.merged
            - rule: self.output.select == oldSelf.output.select
              message: output.select cannot change; create a new job with its own output
              fieldPath: .output.select
            - rule: 'has(self.lora) ? has(oldSelf.lora) && self.lora == oldSelf.lora : !(has(oldSelf.lora))'
              message: lora cannot change; create a new job with its own output
              fieldPath: .lora
            - rule: self.training == oldSelf.training
              message: training cannot change; create a new job with its own output
              fieldPath: .training
            - rule: 'has(self.graders) ? has(oldSelf.graders) && self.graders == oldSelf.graders : !(has(oldSelf.graders))'
              message: graders cannot change; create a new job with its own output
              fieldPath: .graders
            - rule: 'has(self.code) ? has(oldSelf.code) && self.code == oldSelf.code : !(has(oldSelf.code))'
              message: code cannot change; create a new job with its own output
              fieldPath: .code
            - rule: 'has(self.generation) ? has(oldSelf.generation) && self.generation == oldSelf.generation : !(has(oldSelf.generation))'
              message: generation cannot change; create a new job with its own output
              fieldPath: .generation
          status:
            description: What the job is doing, and why.
            properties:
              phase:
                type: string
                description: Pending, Preparing, Queued, Running, Restarting, Suspended, Publishing, Succeeded or Failed.
                  The last two are final.
              reason:
                type: string
                description: Why the job waits, restarts or has failed. WorseThanBase if it has succeeded with a higher held-out
                  loss or, with graders, with a score that fell by more than chance. Otherwise a job that has succeeded has
                  a reason only if it could not be published.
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
                      description: Prepared, Planned, Running, Suspended, Succeeded or Failed, and Published if the job publishes.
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
              submitter:
                type: string
                description: The user who created the job. It is set only if the chart's admission policy has checked that
                  name.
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
                description: The number of restarts that no longer count against spec.maxRestarts, because the job has since
                  trained for an hour and saved a checkpoint.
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
                description: The ephemeral storage that the prepare pod needs to copy the model to S3.
              modelCacheUri:
                type: string
                description: 'The model cache: spec.model.cacheUri, or else the chart''s default when the job started.'
              parentUri:
                type: string
                description: The output of the job that spec.model.uri names, once that job has succeeded.
              jobOutputs:
                additionalProperties:
                  type: string
                type: object
                description: The outputs of the jobs that the teacher and the graders name, by the job's name, once all have
                  succeeded.
              baseClaims:
                items:
                  type: string
                type: array
                description: Additional PersistentVolumeClaims that the pods mount, because they hold the base model of the
                  adapter or checkpoint that the job names.
              gpuHours:
                type: number
                description: The GPU-hours that the job's trainer pods have used, over all attempts.
              gpuUse:
                description: The GPUs that the job's running pods hold.
                properties:
                  gpus:
                    description: The number of GPUs.
                    type: integer
                  countedUntil:
                    description: The time up to which status.gpuHours includes them.
                    format: date-time
                    type: string
                type: object
              facts:
                description: What the prepare pod found out about the models, the data and the output.
                properties:
                  model:
                    description: The model's shape, from its config and the headers of its weight files.
                    properties:
                      modelType:
                        description: The `model_type` of its config.
                        type: string
                      commit:
                        type: string
                        description: The commit of a hub model, or the digest of an image.
                      parameters:
                        description: The total number of parameters. Tied parameters are counted once.
                        type: integer
                      unusedParameters:
                        type: integer
                        description: The number of parameters that text does not pass through, such as those of a vision tower.
                          They are not loaded.
                      largestBlockParameters:
                        description: Parameters of the largest block.
                        type: integer
                      loraWidth:
                        description: The input size plus the output size, summed over the layers that LoRA adapts. Multiplied
                          by the LoRA rank, it gives the number of adapter parameters.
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
                        description: The number of query heads, or 0 for a model without attention.
                        type: integer
                      keyValueHeads:
                        description: The number of key and value heads.
                        type: integer
                      headSize:
                        description: The dimension of one attention head.
                        type: integer
                      vocabularySize:
                        description: The number of rows in the embedding matrix.
                        type: integer
                      perLayerWidth:
                        type: integer
                        description: The width of a second embedding matrix that gives each block an input of its own, as
                          in Gemma 4 E2B and E4B.
                      tiedEmbeddings:
                        description: Whether the LM head is tied to the input embedding.
                        type: boolean
                      contextLength:
                        type: integer
                        description: The longest sequence that the model was built for.
                      attentionDropout:
                        description: Whether the model uses attention dropout.
                        type: boolean
                      softcap:
                        description: Whether attention scores are soft-capped.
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
                            description: The number of values per token that pass through a normalization layer, summed over
                              all blocks.
                            type: integer
                          attentionLayers:
                            description: The number of attention layers, including token mixers that are not in `mamba` or
                              `linearAttention`.
                            type: integer
                          gatedAttention:
                            type: boolean
                            description: Whether the query projection also gives a gate for attention's output.
                          denseLayers:
                            description: The number of feed-forward layers without experts.
                            type: integer
                          denseWidth:
                            description: The intermediate size of the feed-forward layers without experts.
                            type: integer
                          activation:
                            description: 'The feed-forward activation: SwiGLU or GeGLU, gpt-oss''s clamped SwiGLU, squared
                              ReLU, or any other.'
                            type: string
                          experts:
                            description: The mixture-of-experts layers.
                            properties:
                              layers:
                                description: The number of layers of this kind.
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
                                description: The number of layers of this kind.
                                type: integer
                              width:
                                description: The width of the scan's output.
                                type: integer
                              projectionWidth:
                                description: The width of the input projection's output.
                                type: integer
                              heads:
                                type: integer
                                description: The number of heads of a Mamba-2 layer, which context parallelism divides among
                                  the ranks.
                              groups:
                                type: integer
                                description: The number of groups of those heads that share the matrices B and C.
                            type: object
                          linearAttention:
                            description: The gated delta-rule layers, as in Qwen3.5 and Qwen3-Next.
                            properties:
                              layers:
                                description: The number of layers of this kind.
                                type: integer
                              keyHeads:
                                description: The number of heads of the queries and of the keys.
                                type: integer
                              valueHeads:
                                description: The number of heads of the values, which context parallelism divides among the
                                  ranks.
                                type: integer
                              keySize:
                                description: The size of a key head.
                                type: integer
                              valueSize:
                                description: The size of a value head.
                                type: integer
                            type: object
                          linearAttentionState:
                            type: integer
                            description: The number of values that the linear attention layers together hold for each answer
                              that is being generated.
                        type: object
                      adapterRank:
                        type: integer
                        description: The rank of the adapter that a LoRA job continues to train. It overrides spec.lora.rank.
                      adapterHasExperts:
                        type: boolean
                        description: True if the adapter that the job continues to train also adapts experts. It overrides
                          spec.lora.experts.
                      nf4Parameters:
                        type: integer
                        description: The number of parameters that model.quantization stores in 4 bits with nf4.
                      int8OnlyParameters:
                        type: integer
                        description: The further parameters that int8 quantizes. nf4 leaves them out, because 64 does not
                          divide their width.
                      trained:
                        description: The trained part of the model. If it is absent, all weights are trained, or with LoRA
                          only the adapters.
                        properties:
                          parameters:
                            description: The number of parameters that are trained in full. LoRA's adapters are not among
                              them.
                            type: integer
                          blockParameters:
                            description: The largest number of those in one block.
                            type: integer
                          embedding:
                            description: Whether the input embedding is trained in full.
                            type: boolean
                          head:
                            description: Whether the language head is trained in full.
                            type: boolean
                          feedForward:
                            description: Whether any feed-forward layer or expert is trained or adapted.
                            type: boolean
                          backwardLayers:
                            description: The number of blocks that the backward pass goes through. It ends at the first trained
                              weight.
                            type: integer
                        type: object
                    type: object
                  teacher:
                    description: The model's shape, from its config and the headers of its weight files.
                    properties:
                      modelType:
                        description: The `model_type` of its config.
                        type: string
                      commit:
                        type: string
                        description: The commit of a hub model, or the digest of an image.
                      parameters:
                        description: The total number of parameters. Tied parameters are counted once.
                        type: integer
                      unusedParameters:
                        type: integer
                        description: The number of parameters that text does not pass through, such as those of a vision tower.
                          They are not loaded.
                      largestBlockParameters:
                        description: Parameters of the largest block.
                        type: integer
                      loraWidth:
                        description: The input size plus the output size, summed over the layers that LoRA adapts. Multiplied
                          by the LoRA rank, it gives the number of adapter parameters.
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
                        description: The number of query heads, or 0 for a model without attention.
                        type: integer
                      keyValueHeads:
                        description: The number of key and value heads.
                        type: integer
                      headSize:
                        description: The dimension of one attention head.
                        type: integer
                      vocabularySize:
                        description: The number of rows in the embedding matrix.
                        type: integer
                      perLayerWidth:
                        type: integer
                        description: The width of a second embedding matrix that gives each block an input of its own, as
                          in Gemma 4 E2B and E4B.
                      tiedEmbeddings:
                        description: Whether the LM head is tied to the input embedding.
                        type: boolean
                      contextLength:
                        type: integer
                        description: The longest sequence that the model was built for.
                      attentionDropout:
                        description: Whether the model uses attention dropout.
                        type: boolean
                      softcap:
                        description: Whether attention scores are soft-capped.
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
                            description: The number of values per token that pass through a normalization layer, summed over
                              all blocks.
                            type: integer
                          attentionLayers:
                            description: The number of attention layers, including token mixers that are not in `mamba` or
                              `linearAttention`.
                            type: integer
                          gatedAttention:
                            type: boolean
                            description: Whether the query projection also gives a gate for attention's output.
                          denseLayers:
                            description: The number of feed-forward layers without experts.
                            type: integer
                          denseWidth:
                            description: The intermediate size of the feed-forward layers without experts.
                            type: integer
                          activation:
                            description: 'The feed-forward activation: SwiGLU or GeGLU, gpt-oss''s clamped SwiGLU, squared
                              ReLU, or any other.'
                            type: string
                          experts:
                            description: The mixture-of-experts layers.
                            properties:
                              layers:
                                description: The number of layers of this kind.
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
                                description: The number of layers of this kind.
                                type: integer
                              width:
                                description: The width of the scan's output.
                                type: integer
                              projectionWidth:
                                description: The width of the input projection's output.
                                type: integer
                              heads:
                                type: integer
                                description: The number of heads of a Mamba-2 layer, which context parallelism divides among
                                  the ranks.
                              groups:
                                type: integer
                                description: The number of groups of those heads that share the matrices B and C.
                            type: object
                          linearAttention:
                            description: The gated delta-rule layers, as in Qwen3.5 and Qwen3-Next.
                            properties:
                              layers:
                                description: The number of layers of this kind.
                                type: integer
                              keyHeads:
                                description: The number of heads of the queries and of the keys.
                                type: integer
                              valueHeads:
                                description: The number of heads of the values, which context parallelism divides among the
                                  ranks.
                                type: integer
                              keySize:
                                description: The size of a key head.
                                type: integer
                              valueSize:
                                description: The size of a value head.
                                type: integer
                            type: object
                          linearAttentionState:
                            type: integer
                            description: The number of values that the linear attention layers together hold for each answer
                              that is being generated.
                        type: object
                      adapterRank:
                        type: integer
                        description: The rank of the adapter that a LoRA job continues to train. It overrides spec.lora.rank.
                      adapterHasExperts:
                        type: boolean
                        description: True if the adapter that the job continues to train also adapts experts. It overrides
                          spec.lora.experts.
                      nf4Parameters:
                        type: integer
                        description: The number of parameters that model.quantization stores in 4 bits with nf4.
                      int8OnlyParameters:
                        type: integer
                        description: The further parameters that int8 quantizes. nf4 leaves them out, because 64 does not
                          divide their width.
                      trained:
                        description: The trained part of the model. If it is absent, all weights are trained, or with LoRA
                          only the adapters.
                        properties:
                          parameters:
                            description: The number of parameters that are trained in full. LoRA's adapters are not among
                              them.
                            type: integer
                          blockParameters:
                            description: The largest number of those in one block.
                            type: integer
                          embedding:
                            description: Whether the input embedding is trained in full.
                            type: boolean
                          head:
                            description: Whether the language head is trained in full.
                            type: boolean
                          feedForward:
                            description: Whether any feed-forward layer or expert is trained or adapted.
                            type: boolean
                          backwardLayers:
                            description: The number of blocks that the backward pass goes through. It ends at the first trained
                              weight.
                            type: integer
                        type: object
                    type: object
                  rewardModels:
                    description: The models that graders name. Each value is a sum over all of them, since they run side by
                      side.
                    properties:
                      count:
                        description: The number of models.
                        type: integer
                      parameters:
                        description: Their parameters.
                        type: integer
                      layers:
                        description: Their blocks.
                        type: integer
                      activationWidth:
                        description: The approximate peak number of activation values for each token.
                        type: integer
                      eagerHeads:
                        description: The attention heads of those models whose attention scores are materialized, for soft-capping
                          or sinks.
                        type: integer
                    type: object
                  data:
                    description: Counts of the training data.
                    properties:
                      format:
                        description: The format of the dataset's rows, such as prompt-completion.
                        type: string
                      rows:
                        description: The number of rows that were read.
                        type: integer
                      examples:
                        description: Examples to train on.
                        type: integer
                      dropped:
                        description: The number of rows that were dropped, and so produced no example.
                        type: integer
                      truncated:
                        description: The number of examples that were truncated at maxLength.
                        type: integer
                      tokens:
                        description: Tokens in the examples.
                        type: integer
                      trainedTokens:
                        description: The number of tokens on which the loss is computed.
                        type: integer
                      longest:
                        description: Tokens in the longest example, held-out ones included.
                        type: integer
                      longestComputed:
                        type: integer
                        description: For preference pairs, the number of tokens in the longest pair when its prompt is counted
                          once.
                      longestComputedSplit:
                        type: integer
                        description: The same under context parallelism, which computes a prompt once only if it is at least
                          half of the sequence.
                      medianLength:
                        description: Tokens in the median example.
                        type: integer
                      evalExamples:
                        description: Examples held out for evaluation.
                        type: integer
                      gradedRows:
                        type: integer
                        description: The number of held-out rows whose prompts the model answers for the graders.
                      longestPrompt:
                        type: integer
                        description: Tokens in the longest prompt that the model answers.
                      images:
                        description: The images in the data.
                        properties:
                          count:
                            description: Images in the examples to train on.
                            type: integer
                          tokens:
                            description: The number of placeholder tokens that image features replace.
                            type: integer
                          valuesPerToken:
                            description: The largest number of pixel values per image token.
                            type: integer
                          towerValues:
                            description: The approximate peak number of activation values in the vision tower, for the largest
                              image.
                            type: integer
                          bidirectional:
                            description: Whether attention among an image's tokens is bidirectional, which rules out context
                              parallelism.
                            type: boolean
                        type: object
                      warnings:
                        description: What was skipped, changed or left out, most important first. `finetune check` lists all
                          of it.
                        items:
                          type: string
                        type: array
                    type: object
                  hasParent:
                    type: boolean
                    description: True if the job starts from the result of an earlier run or from an adapter, and not from
                      a base model.
                  scratchBytes:
                    type: integer
                    description: The size of the files that each trainer pod copies from S3 to its own disk.
                  output:
                    description: The state of the output's volume after preparation wrote the model and the examples to it.
                    properties:
                      freeBytes:
                        description: The free space on the volume, in bytes.
                        type: integer
                      checkpoints:
                        description: The number of complete checkpoints from earlier attempts at this run.
                        type: integer
                      checkpointBytes:
                        description: The size of those checkpoints in bytes. Later checkpoints will reuse this space.
                        type: integer
                      stepsLeft:
                        type: integer
                        description: The number of steps that remain after the newest of those checkpoints.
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
                  extraGpus:
                    type: integer
                    description: How many of the GPUs the job has grown by through resources.maxGpus, and gives back when
                      other jobs need them.
                  contextParallel:
                    description: 'The context-parallel degree: the number of ranks over which each sequence is split.'
                    type: integer
                  expertParallel:
                    description: 'The expert-parallel degree: the number of ranks among which each layer''s experts are divided.
                      It divides shardSize.'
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
                    description: The percentage of each kind of block that activation checkpointing recomputes, rounded up.
                      It is absent if all blocks or none are recomputed.
                  keepGathered:
                    description: Whether FSDP keeps weights and gradients unsharded through a step, so that ranks communicate
                      once a step.
                    type: boolean
                  sampling:
                    description: How each rank generates the answers that graders score.
                    properties:
                      batchTokens:
                        description: 'The most tokens in a batch: its answers times the length of the longest prompt plus
                          maxNewTokens. The KV cache and the prompts'' activations of that many tokens fit in memory. A longer
                          prompt gets a batch of its own.'
                        type: integer
                      keepGathered:
                        description: Whether FSDP keeps the whole weights on each rank while it generates. Otherwise they
                          are gathered for each token.
                        type: boolean
                      vllmBytes:
                        type: integer
                        description: The memory that each rank's vLLM takes while it is awake. It is absent if the job does
                          not sample with vLLM.
                      whyNoVllm:
                        type: string
                        description: Why a job that samples its answers cannot use vLLM on this hardware.
                    type: object
                  estimatedMemoryBytes:
                    type: integer
                    description: The estimated peak memory of one rank's tensors, in a step or while it generates answers.
                  peakTflops:
                    type: number
                    description: One GPU's peak dense 16-bit TFLOP/s, for MFU. Absent if it is not known.
                  pool:
                    type: string
                    description: The ID of the chosen pool, which is a group of nodes with the same hardware.
                  domain:
                    type: string
                    description: The zone and NVLink domain to which a multi-node plan is pinned.
                  network:
                    type: string
                    description: The network between the nodes of a multi-node plan. rdma includes InfiniBand, RoCE, EFA and
                      NVLink.
                  estimate:
                    description: A rough estimate of the time to train and to generate answers, from the GPU's peak speed.
                      It excludes loading, saving and a run's evaluations of the loss.
                    properties:
                      seconds:
                        description: The estimated time for all training steps and generated answers.
                        type: integer
                      gpuHours:
                        description: The estimated time in hours, multiplied by the number of GPUs.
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
                        description: The peak size of the checkpoints and the export together.
                        type: integer
                      checkpoints:
                        description: The most checkpoints that exist at once, including one that is being written.
                        type: integer
                      checkpointBytes:
                        description: The size of one checkpoint.
                        type: integer
                      exportBytes:
                        description: The size of the export, including merged/.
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
                      preferredHostnames:
                        items:
                          type: string
                        type: array
                        description: The nodes that the pods prefer, because the job ran on them before it was resized.
                      tolerations:
                        description: Tolerations for the taints of GPU nodes, added to those in spec.pod.
                        items:
                          description: A taint of GPU nodes that the pods tolerate.
                          properties:
                            key:
                              description: The taint's key.
                              type: string
                            operator:
                              description: Equal requires the taint's value to match, and Exists accepts any value.
                              type: string
                            value:
                              type: string
                              description: The taint's value.
                            effect:
                              type: string
                              description: The taint's effect. If it is absent, all effects are tolerated.
                          type: object
                        type: array
                      runtimeClassName:
                        type: string
                        description: The RuntimeClass for the GPU vendor, if the chart sets one.
                      cpu:
                        type: string
                        description: The CPU request.
                      memory:
                        type: string
                        description: The host memory request.
                      ephemeralStorage:
                        type: string
                        description: The ephemeral-storage request, for the files that are copied from S3.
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
                        description: Node labels, such as the zone, that must have the same value for all pods. The scheduler
                          chooses the value.
                      computeDomain:
                        type: boolean
                        description: Whether the nodes are connected by NVLink, so that the pods need a ComputeDomain.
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
                      description: A warning about this plan. Each is also posted as an Event.
                      properties:
                        reason:
                          description: 'The kind of warning: NoFastNetwork, LowDiskSpace or ShortGracePeriod.'
                          type: string
                        message:
                          description: What may happen, and what to do.
                          type: string
                      type: object
                    type: array
                    description: The warnings about this plan.
                type: object
              elastic:
                description: The sizes of a job that has resources.maxGpus, and its progress from one to another.
                properties:
                  sizes:
                    description: The sizes that the job may take in its pool, smallest first. Each is clearly faster than
                      the one before it.
                    items:
                      description: A number of GPUs on which the job can run.
                      properties:
                        gpus:
                          description: The number of GPUs.
                          type: integer
                        nodes:
                          description: The number of nodes that they are spread over.
                          type: integer
                        speedup:
                          description: The estimated speed, as a multiple of the smallest size's.
                          type: number
                      type: object
                    type: array
                  listedInAttempt:
                    description: The number of the attempt in which the sizes were listed.
                    type: integer
                  reachableGpus:
                    description: The most GPUs that maxGpus, the nodes and the queue allowed then. The sizes are listed again
                      when it changes.
                    type: integer
                  message:
                    type: string
                    description: Why the job runs on fewer than maxGpus.
                  roomSince:
                    format: date-time
                    type: string
                    description: Since when a larger size has had room without a break.
                  resize:
                    description: The latest change of size, which may still be in progress.
                    properties:
                      attempt:
                        description: The number of the attempt that ends for it.
                        type: integer
                      fromGpus:
                        description: The number of GPUs of that attempt.
                        type: integer
                      to:
                        description: A number of GPUs on which the job can run.
                        properties:
                          gpus:
                            description: The number of GPUs.
                            type: integer
                          nodes:
                            description: The number of nodes that they are spread over.
                            type: integer
                          speedup:
                            description: The estimated speed, as a multiple of the smallest size's.
                            type: number
                        type: object
                      message:
                        description: Why the size changes.
                        type: string
                      step:
                        description: The last step that the attempt had reported. If the next one resumes from before it,
                          the save has failed.
                        type: integer
                      holdUntil:
                        format: date-time
                        type: string
                        description: Jobs that could take the GPUs wait until this time at most. It is absent once the new
                          pods have their nodes.
                      sharesQuota:
                        description: Whether the namespace has a ResourceQuota, so that its other jobs wait even if many nodes
                          are free.
                        type: boolean
                    type: object
                  resizes:
                    description: How often the job has stopped to change its size. These count neither as restarts nor as
                      disruptions.
                    type: integer
                  setbacks:
                    description: Consecutive times that growing has failed or was soon undone. Each doubles the wait before
                      the job grows.
                    type: integer
                  lostSteps:
                    description: Whether the checkpoint of a resize was not saved. The job then grows no more, since that
                      could happen again.
                    type: boolean
                  outOfMemoryGpus:
                    type: integer
                    description: The smallest size at which the job ran out of memory after it had grown. It stays below that
                      size.
                type: object
              attempt:
                description: The latest attempt, which is one run of the prepare pod or of the trainer pods.
                properties:
                  stage:
                    description: prepare, train or publish.
                    type: string
                  number:
                    description: The attempt's number, which counts from 1 in each stage.
                    type: integer
                  name:
                    description: The name of the pod or, in training, of the trainer pods' Job.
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
                    description: When its pods were first blocked from starting by the cause in status.reason.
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
                description: The kernels and features that the trainer uses, as decided by its start-up checks.
                properties:
                  attention:
                    description: The attention kernel in use. torch_varlen is PyTorch's variable-length kernel, which runs
                      once for a whole pack. sdpa runs once for each example.
                    type: string
                  patches:
                    description: The model patches that were applied.
                    items:
                      type: string
                    type: array
                  fusedLayers:
                    description: The kinds of layer that run as fused kernels.
                    items:
                      type: string
                    type: array
                  packing:
                    description: Whether several examples are packed into one sequence, without padding.
                    type: boolean
                  contextParallel:
                    description: 'The context-parallel degree: the number of ranks over which each sequence is split.'
                    type: integer
                  sharedPrefixes:
                    description: Whether a prefix that examples have in common is computed once.
                    type: boolean
                  sampler:
                    type: string
                    description: 'What generates the answers that are trained: builtin or vllm.'
                  notes:
                    description: Each fallback from the fastest path, and its cause.
                    items:
                      type: string
                    type: array
                  servingNote:
                    type: string
                    description: Why an inference server may be unable to load the adapter, and what to serve instead.
                  trackerProblems:
                    items:
                      type: string
                    type: array
                    description: A message for each experiment tracker that is disabled, is unreachable or has missed some
                      of this attempt's steps.
                  network:
                    description: The network between the nodes, as measured before step 1.
                    properties:
                      transport:
                        description: NCCL's name for the transport, such as IB, Libfabric or Socket. It is NVLink inside an
                          NVLink domain, and gloo on CPU.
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
                description: The progress and metrics of training, as of the latest step.
                properties:
                  step:
                    description: The number of completed steps.
                    type: integer
                  totalSteps:
                    description: Steps in the whole run. A job that only evaluates has 0.
                    type: integer
                  loss:
                    type: number
                    description: The loss of the latest step.
                  reward:
                    type: number
                    description: The mean reward of the answers that the latest step has sampled.
                  firstReward:
                    type: number
                    description: The mean reward in step 1.
                  evalLoss:
                    type: number
                    description: The latest loss on the held-out rows. Once the run has ended, evalLoss, evalTokenAccuracy
                      and evalExactMatch are those of the exported step.
                  evalTokenAccuracy:
                    type: number
                    description: Top-1 accuracy on the trained tokens of the held-out rows, as a fraction.
                  evalExactMatch:
                    type: number
                    description: The fraction of held-out examples in which every trained token is the model's top-1 prediction,
                      so that greedy decoding would reproduce the answer exactly.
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
                    description: The fraction of the latest step's preference pairs whose chosen answer has the higher reward.
                  rewardMargin:
                    type: number
                    description: The chosen answer's reward minus the rejected answer's, averaged over the latest step.
                  evalRewardAccuracy:
                    type: number
                    description: The reward accuracy on held-out pairs, at the step of evalLoss.
                  evalRewardMargin:
                    type: number
                    description: The reward margin on held-out pairs, at the step of evalLoss.
                  evalRewardAccuracyBefore:
                    type: number
                    description: The held-out reward accuracy before step 1. It is 0 with dpo, where chosen and rejected answers
                      start with equal rewards.
                  evalRewardMarginBefore:
                    type: number
                    description: The held-out reward margin before step 1.
                  referencePercent:
                    type: integer
                    description: The percentage of pairs that dpo's reference model has scored. It is present only during
                      that pass.
                  metrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The objective's own metrics in the latest step, by their names in metrics.jsonl.
                  evalMetrics:
                    additionalProperties:
                      type: number
                    type: object
                    description: The held-out metrics other than the loss, at the step of evalLoss.
                  evalMetricsBefore:
                    additionalProperties:
                      type: number
                    type: object
                    description: The held-out metrics other than the loss, before step 1.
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
                  score:
                    description: How the graders scored the held-out answers of the exported step, or how often a classifier
                      or a reward model was right. It is present once the run has ended. "Before" is the model that the run
                      started from.
                    properties:
                      rows:
                        description: The number of held-out rows that the model answered.
                        type: integer
                      graded:
                        description: The number of rows that got a score. On the others a grader failed, or none applied.
                        type: integer
                      gradedBefore:
                        description: The number of rows that got a score before step 1.
                        type: integer
                      mean:
                        type: number
                        description: The mean score of the graded rows.
                      meanBefore:
                        type: number
                        description: The mean score before step 1.
                      meanByGuessing:
                        type: number
                        description: For a new head, the accuracy of always answering the most common label, or of choosing
                          one answer of a pair at random. The p-value then compares with that, because the head was random
                          before step 1.
                      right:
                        type: integer
                        description: The number of right answers. It is present only if every score is either 0 or the full
                          mark.
                      rightBefore:
                        type: integer
                        description: The number of right answers before step 1.
                      failures:
                        description: The number of rows on which a grader raised an exception or timed out.
                        type: integer
                      failuresBefore:
                        description: The number of such rows before step 1.
                        type: integer
                      truncated:
                        description: The number of answers that reached the length limit before the model ended them.
                        type: integer
                      pValue:
                        type: number
                        description: The two-sided p-value of a paired test on the rows that have a score both before and
                          after.
                      withinChance:
                        type: boolean
                        description: Whether the p-value is above 0.05, so that these rows do not show that either model is
                          better.
                    type: object
                  scoring:
                    description: The progress of a scoring pass over the examples, which some objectives make before step
                      1.
                    properties:
                      description:
                        description: What is being scored.
                        type: string
                      percent:
                        description: The percentage of the pass that is done.
                        type: integer
                    type: object
                  warnings:
                    items:
                      description: A sign that the run is not learning what it should. It also becomes an Event.
                      properties:
                        reason:
                          description: 'The Event''s reason: GroupsTied or AnswersTruncated.'
                          type: string
                        message:
                          description: What was seen, in which steps, and the remedy.
                          type: string
                      type: object
                    type: array
                    description: What the sampled answers have shown to be wrong, at any step so far.
                  tokensPerSecond:
                    type: number
                    description: Throughput over all ranks.
                  secondsLeft:
                    type: integer
                    description: The estimated time to the last step.
                  endedBy:
                    type: string
                    description: 'The spec field that ended the run before its last step, if any: stop or earlyStoppingPatience.'
                  exportedStep:
                    type: integer
                    description: The step whose weights were exported.
                type: object
              checkpoint:
                description: The latest complete checkpoint.
                properties:
                  step:
                    description: The step at which it was saved.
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
              published:
                items:
                  description: An address that holds the tuned model.
                  properties:
                    uri:
                      description: The address, as spec.output.publish has it.
                      type: string
                    digest:
                      type: string
                      description: For an oci:// address, the digest of the image's manifest.
                    commit:
                      type: string
                      description: For an hf:// address, the commit that holds the model.
                  type: object
                type: array
                description: The addresses of spec.output.publish that hold the tuned model.
              unpublished:
                items:
                  description: An address that the tuned model could not be sent to.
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
                    uri:
                      description: The address, as spec.output.publish has it.
                      type: string
                    request:
                      description: The job's generation and its finetune.dev/publish annotation at the time. A change of either
                        tries again.
                      type: string
                  type: object
                type: array
                description: The addresses of spec.output.publish that do not, and why. `kubectl finetune publish` tries them
                  again.
              publishing:
                description: The latest pod that sends the tuned model to an address of spec.output.publish.
                properties:
                  stage:
                    description: prepare, train or publish.
                    type: string
                  number:
                    description: The attempt's number, which counts from 1 in each stage.
                    type: integer
                  name:
                    description: The name of the pod or, in training, of the trainer pods' Job.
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
                    description: When its pods were first blocked from starting by the cause in status.reason.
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
                  uri:
                    description: That address.
                    type: string
                  request:
                    description: The job's generation and its finetune.dev/publish annotation when the pod was created.
                    type: string
                  tries:
                    description: How many pods in a row have tried this address for this request.
                    type: integer
                type: object
              summary:
                description: Short texts for the columns of kubectl get.
                properties:
                  gpus:
                    type: string
                    description: The hardware, such as 16xH100.
                  step:
                    type: string
                    description: The completed steps and the total steps, such as 120/500.
                  reward:
                    type: string
                    description: In a job that samples its answers, the latest mean reward, rounded.
                  loss:
                    type: string
                    description: The latest loss, rounded.
                  score:
                    type: string
                    description: With graders, the latest mean score on the held-out rows or, at the end, the right answers,
                      such as 18/24.
                  timeLeft:
                    type: string
                    description: The estimated time to the last step, such as 1h05m.
                  tokensPerSecond:
                    type: string
                    description: Throughput, rounded.
                type: object
            type: object
        x-kubernetes-validations:
        - rule: (self.spec.resources == oldSelf.spec.resources) || !has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase
            in ['Pending', 'Suspended']
          message: resources can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.resources
        - rule: (self.spec.runtime == oldSelf.spec.runtime) || !has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase
            in ['Pending', 'Suspended']
          message: runtime can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.runtime
        - rule: (self.spec.pod == oldSelf.spec.pod) || !has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase
            in ['Pending', 'Suspended']
          message: pod can change only while the job is Pending or Suspended; set spec.suspend first
          fieldPath: .spec.pod
