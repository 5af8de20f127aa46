#!/bin/sh
# From a text file to a model that chats in llama.cpp. Run it in the checkout: sh dev/journey.sh TEXT NEW_FOLDER
# To change a setting, put it before the command: STEPS=5000 CHATS=my.jsonl sh dev/journey.sh my.txt runs/larger
: "${TOKENS:=2048}"     # in the vocabulary
: "${LAYERS:=4}"
: "${WIDTH:=128}"       # channels: a multiple of 8
: "${CONTEXT:=256}"     # the longest chat, in tokens. The text must be at least 5 times as long
: "${STEPS:=1000}"      # of pretraining
: "${CHAT_STEPS:=800}"
: "${CHATS:=}"          # a file of your own chats, at least 20. Without it, chats about train tickets are made up

set -eu
fail() { echo "error: $1" >&2; exit 1; }
[ $# -eq 2 ] && [ -f train_gpt2.py ] || fail "in the checkout, run: sh dev/journey.sh my.txt runs/journey"
text=$1 out=$2 chats=${CHATS:-$2/chats.jsonl}
[ -e "$text" ] || fail "there is no $text; give a file of text"
[ -z "$(ls -A "$out" 2>/dev/null)" ] || fail "$out is not empty; delete it, or give another folder"
python -c "import gguf" 2>/dev/null || fail "the export needs the package gguf; run pip install gguf"
mkdir -p "$out"
llama="--architecture llama --n_layer $LAYERS --n_embd $WIDTH --config maxT=$CONTEXT"

# 1. The chats
[ -n "$CHATS" ] || python -m dev.make_chats "$chats" --count 3000

# 2. A tokenizer, for the words of both the text and the chats. A run of no steps then finds any fault in the chats
python -m dev.train_tokenizer "$text" "$chats" --size "$TOKENS" --output "$out/tokenizer"
python train_gpt2.py $llama --tokenizer "$out/tokenizer" --input_text "$chats" --loss_on answers \
    --batch_size 16 --num_iterations 0 --val_loss_every 0 --sample_every 0 > /dev/null

# 3. Pretraining: a small Llama learns to continue the text
python train_gpt2.py $llama --tokenizer "$out/tokenizer" --input_text "$text" --optimizer muon \
    --batch_size 4 --sequence_length "$CONTEXT" --num_iterations "$STEPS" --output_dir "$out/pretrained"

# 4. Chat tuning: the model learns to answer, and then to stop
python train_gpt2.py --model "$out/pretrained" --input_text "$chats" --learning_rate 2e-3 --schedule linear \
    --batch_size 16 --num_iterations "$CHAT_STEPS" --output_dir "$out/tuned"

# 5. One file for llama.cpp, with the weights, the tokenizer and the chat template
python train_gpt2.py --model "$out/tuned" --export "$out/model.gguf"

echo "Talk to it with: python train_gpt2.py --model '$out/tuned' --chat 1"
echo "Or in llama.cpp: llama-cli --model '$out/model.gguf'"
