# Which films will this person like next?
name: watches
task: retrieval
data:
  train: ratings.tsv
  split: {valid: 0.1, test: 0.1}
  filter: [{column: rating, at_least: 3}]
  joins:
    - {path: movies.tsv, key: movie}
user: user
item: movie
features:
  genres: {type: ids, separator: " "}
