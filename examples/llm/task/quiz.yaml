# The quiz as an lm-eval task: right if the answer's first clause ends with the target.
task: quiz
dataset_path: json
dataset_kwargs:
  data_files:
    test: quiz.jsonl
test_split: test
output_type: generate_until
doc_to_text: input
doc_to_target: target
generation_kwargs:
  until: ["."]  # transformers serve refuses an empty list
  max_gen_toks: 12
  temperature: 0
filter_list:
  - name: last-word
    filter:
      - function: regex
        regex_pattern: '(\w+)\W*?(?:[.,]|$)'
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    ignore_case: true
