# Will this person give this film four stars or more?
name: likes
task: binary
data:
  train: ratings.tsv
  split: {valid: 0.1, test: 0.1}
  filter: [{column: rating, not_in: [3]}]
  joins:
    - {path: movies.tsv, key: movie}
    - {path: users.tsv, key: user}
label: {column: rating, at_least: 4}
user: user
item: movie
features:
  genres: {type: ids, separator: " "}
  year: id
  age: number
  gender: id
  occupation: id
# Data this small trains sooner in one process, as `watches` does. This shows sharded tables on Ray.
train: {workers: 2}
tables: {sharding: row_wise}
