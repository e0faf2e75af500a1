# Tiny Shakespeare, compiled by Andrej Karpathy for char-rnn. Save it as data/shakespeare.txt, from
#   https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
input = "data/shakespeare.txt"
tokenizer = "char"
val_fraction = 0.1
out_dir = "data/shakespeare_char"
