recipe: ../recipe.yaml
data:
  mix: [{path: misread/folder}, {path: misread/lists.json}, {path: misread/passages.csv}, {path: misread/chats.jsonl}]
train: {save_every: 2, keep_checkpoints: 2}
guards: {skip: answers_cut}
