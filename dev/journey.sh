#!/bin/sh
# From a text file to a model that chats in llama.cpp. Run it in the checkout: sh dev/journey.sh TEXT NEW_FOLDER
# The last step needs: pip install gguf
# To change a size or the chats, set the name in capitals before the command:
#     STEPS=5000 WIDTH=256 CHATS=my.jsonl sh dev/journey.sh my.txt runs/larger
set -eu
[ $# -eq 2 ] || { echo "error: give a text file and a new folder: sh dev/journey.sh my.txt runs/journey" >&2; exit 1; }
python -c "import gguf" 2>/dev/null || { echo "error: the export needs gguf; run pip install gguf" >&2; exit 1; }
text=$1 out=$2
mkdir -p "$out"

# 1. Made-up chats about train tickets, unless you give your own
chats=${CHATS:-$out/chats.jsonl}
[ -n "${CHATS:-}" ] || python -m dev.make_chats "$chats" --count 3000

# 2. A tokenizer, for the words of both the text and the chats
python -m dev.train_tokenizer "$text" "$chats" --size "${TOKENS:-2048}" --output "$out/tokenizer"

# 3. Pretraining: a small Llama learns to continue the text
python train_gpt2.py --architecture llama --n_layer "${LAYERS:-4}" --n_embd "${WIDTH:-128}" --config maxT=256 \
    --tokenizer "$out/tokenizer" --input_text "$text" --optimizer muon \
    --batch_size 4 --sequence_length 256 --num_iterations "${STEPS:-1000}" --output_dir "$out/pretrained"

# 4. Chat tuning: the model learns to answer, and then to stop
python train_gpt2.py --model "$out/pretrained" --input_text "$chats" \
    --batch_size 16 --learning_rate 2e-3 --schedule linear --num_iterations "${CHAT_STEPS:-800}" --output_dir "$out/tuned"

# 5. One file for llama.cpp, with the weights, the tokenizer and the chat template
python train_gpt2.py --model "$out/tuned" --export "$out/model.gguf"

echo "Talk to it with: python train_gpt2.py --model $out/tuned --chat 1"
echo "Or in llama.cpp: llama-cli --model $out/model.gguf"
