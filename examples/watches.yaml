# Which films will this person like next?
name: watches
task: retrieval
data:
  train: ratings.tsv
  split: {by: last, test: 0.1}
  joins:
    - {path: movies.tsv, key: movie}
user: user
item: movie
time: timestamp
event: {column: rating, weights: {1: 0, 2: 0, 3: 1, 4: 1, 5: 1}}
features:
  title: text
  genres: {type: ids, separator: " "}
train: {epochs: 5}            # validation gains nothing after that
