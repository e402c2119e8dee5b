-- Every step of the Redis quota store. ARGV[1] names the step. docs/quota-stores.md has the format.

local FORMAT, ACCOUNTS, NAMES, AGES, HOLDS, LEASES, EXPIRED, SETTLED = unpack(KEYS)
local VERSION = 'otel-budget 1'
local call = redis.call

local format = call('GET', FORMAT)
if format ~= VERSION and (format or call('EXISTS', unpack(KEYS)) > 0) then
  return redis.error_reply('FORMAT ' .. (string.match(format or '', '^otel%-budget (%d+)$') or 'foreign'))
end
if not format then call('SET', FORMAT, VERSION) end

local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local position = 1
local function argument()
  position = position + 1
  return ARGV[position]
end

-- Lua's numbers are exact only to 2^53, or $9 million. So amounts are decimal strings, added in two halves.

local function halves(text)
  if #text <= 12 then return 0, tonumber(text) end
  return tonumber(string.sub(text, 1, -13)), tonumber(string.sub(text, -12))
end

-- a + sign * b, or 0 if that is negative.
local function add(a, b, sign)
  if b == '0' then return a end
  local high, low = halves(a)
  local b_high, b_low = halves(b)
  high, low = high + sign * b_high, low + sign * b_low
  if low < 0 then high, low = high - 1, low + 1e12 elseif low >= 1e12 then high, low = high + 1, low - 1e12 end
  if high < 0 then return '0' end
  if high == 0 then return string.format('%d', low) end
  return string.format('%d%012d', high, low)
end

local function exceeds(a, b) return add(a, b, -1) ~= '0' end

local function split(text, pattern)
  local parts = {}
  for part in string.gmatch(text, pattern) do parts[#parts + 1] = part end
  return parts
end

-- An account is a list of words. SPENT, HELD and LIMIT each come before three: cost, tokens and turns.

local SPENT, HELD, LIVE, BUSY, KEEP_UNTIL, LIMIT = 0, 3, 7, 8, 9, 9
local rows = {}

local function account(name)
  if not rows[name] then
    local stored = call('HGET', ACCOUNTS, name)
    local row = split(stored or '0 0 0 0 0 0 0 0 0 - - -', '%S+')
    row.stored, row.kept_until = stored, row[KEEP_UNTIL]
    rows[name] = row
  end
  return rows[name]
end

local function text_of(row) return table.concat(row, ' ') end

local function add_amount(row, column, amount, sign)
  for i = 1, 3 do row[column + i] = add(row[column + i], amount[i], sign) end
  row.used = true
end

local function save()
  for name, row in pairs(rows) do
    local text = text_of(row)
    if (row.stored or row.used) and text ~= row.stored then
      call('HSET', ACCOUNTS, name, text)
      if not row.stored then call('ZADD', NAMES, 0, name) end
      if not row.stored or row.kept_until ~= row[KEEP_UNTIL] then call('ZADD', AGES, row[KEEP_UNTIL], name) end
    end
  end
  rows = {}
end

-- A hold is a list of lines: cost, tokens, turns, state, then its accounts' names.

local STATE = 4

local function load_hold(name)
  local stored = call('HGET', HOLDS, name)
  return stored and split(stored, '[^\n]+')
end

local function save_hold(name, hold) call('HSET', HOLDS, name, table.concat(hold, '\n')) end

-- Put a hold on its accounts (+1) or take it off (-1).
local function book(hold, sign)
  for i = STATE + 1, #hold do
    local row = account(hold[i])
    if hold[STATE] == 'expired' then
      add_amount(row, SPENT, hold, sign)
    else
      add_amount(row, HELD, hold, sign)
      row[LIVE] = add(row[LIVE], '1', sign)
      if hold[STATE] == 'busy' then row[BUSY] = add(row[BUSY], '1', sign) end
    end
  end
end

local function unschedule(name, hold) call('ZREM', hold[STATE] == 'expired' and EXPIRED or LEASES, name) end

local function place(name, hold, deadline)
  book(hold, 1)
  save_hold(name, hold)
  call('ZADD', hold[STATE] == 'expired' and EXPIRED or LEASES, deadline, name)
end

-- Delete a hold, if there is one. Returns the names of its accounts.
local function release(name)
  local hold = load_hold(name)
  if not hold then return {} end
  book(hold, -1)
  unschedule(name, hold)
  call('HDEL', HOLDS, name)
  return {unpack(hold, STATE + 1)}
end

local function change(name, state, deadline)
  local hold = load_hold(name)
  if not hold then return end
  book(hold, -1)
  unschedule(name, hold)
  hold[STATE] = state
  place(name, hold, deadline)
end

-- Reads the remaining arguments as accounts. Returns their rows, their distinct names, whether `amount` fits,
-- and the names as a set.
local function named_accounts(amount, adopt_terms)
  local listed, names, seen, fits = {}, {}, {}, true
  for name in argument do
    local row, terms = account(name), split(argument(), '%S+')
    listed[#listed + 1] = row
    if not seen[name] then seen[name], names[#names + 1] = true, name end
    if adopt_terms then
      if exceeds(terms[1], row[KEEP_UNTIL]) then row[KEEP_UNTIL] = terms[1] end
      for i = 1, 3 do row[LIMIT + i] = terms[1 + i] end
    end
    for i = 1, amount and 3 or 0 do
      local limit = terms[1 + i]
      if limit ~= '-' and exceeds(add(add(row[SPENT + i], row[HELD + i], 1), amount[i], 1), limit) then fits = false end
    end
  end
  return listed, names, fits, seen
end

local function reply(first, listed)
  local lines = {first}
  for i, row in ipairs(listed) do lines[i + 1] = text_of(row) end
  return table.concat(lines, '\n')
end

local function next_names()
  local prefix, after, count = argument(), argument(), argument()
  return call('ZRANGEBYLEX', NAMES, '(' .. after, '(' .. prefix .. '\127', 'LIMIT', 0, count)
end

-- Forget up to `count` of each kind of thing that is too old. Returns the most that any kind had.
local function sweep(count, retention)
  local expired_seconds, settled_seconds, settled_count = unpack(split(retention, '%S+'))
  save()
  local accounts = call('ZRANGEBYSCORE', AGES, '-inf', '(' .. clock[1], 'LIMIT', 0, count)
  for _, name in ipairs(accounts) do
    if account(name)[LIVE] == '0' then
      call('HDEL', ACCOUNTS, name)
      call('ZREM', NAMES, name)
      call('ZREM', AGES, name)
    else
      call('ZADD', AGES, clock[1] + 60, name)  -- a call is still running in it
    end
  end
  local holds = call('ZRANGEBYSCORE', EXPIRED, '-inf', now - expired_seconds * 1000, 'LIMIT', 0, count)
  for _, name in ipairs(holds) do
    call('HDEL', HOLDS, name)
    call('ZREM', EXPIRED, name)
  end
  local settled = math.min(count, call('ZCARD', SETTLED) - settled_count)
  if settled > 0 then settled = math.min(settled, call('ZCOUNT', SETTLED, '-inf', now - settled_seconds * 1000)) end
  if settled > 0 then call('ZREMRANGEBYRANK', SETTLED, 0, settled - 1) end
  return math.max(#accounts, #holds, settled)
end

local steps = {}

function steps.reserve()
  local name, hold, lease = argument(), split(argument(), '%S+'), argument()
  local listed, names, fits = named_accounts(hold, true)
  if call('HEXISTS', HOLDS, name) == 1 then return reply('granted', listed) end
  if not fits or call('ZSCORE', SETTLED, name) then return reply('refused', listed) end
  hold[STATE] = 'busy'
  for i, account_name in ipairs(names) do hold[STATE + i] = account_name end
  place(name, hold, now + lease)
  return reply('granted', listed)
end

function steps.settle()
  local name, spent, job, retention = argument(), argument(), argument(), argument()
  local first = call('ZADD', SETTLED, 'NX', now, name) == 1
  local listed, names, _, named = named_accounts(nil, first)
  if first then
    release(name)
    if spent ~= '0 0 0' then
      local amount = split(spent, '%S+')
      for _, account_name in ipairs(names) do add_amount(account(account_name), SPENT, amount, 1) end
    end
    if job ~= '' then
      local job_name, lease, worst_case = unpack(split(job, '[^\n]+'))
      local hold = split(worst_case, '%S+')
      hold[STATE] = 'idle'
      for _, earlier in ipairs(release(job_name)) do
        if not named[earlier] then hold[#hold + 1] = earlier end
      end
      for _, account_name in ipairs(names) do hold[#hold + 1] = account_name end
      place(job_name, hold, now + lease)
    end
    -- Now and then, for programs that end before their first tidy.
    if clock[2] % 16 == 0 then sweep(64, retention) end
  end
  return reply('settled', listed)
end

function steps.conclude()
  local names, amount, lines = release(argument()), split(argument(), '%S+'), {}
  for i, name in ipairs(names) do
    add_amount(account(name), SPENT, amount, 1)
    lines[i] = name .. text_of(account(name))
  end
  return table.concat(lines, '\n')
end

function steps.renew()
  local lease = argument()
  for name in argument do change(name, argument(), now + lease) end
  return ''
end

function steps.read() return reply('read', (named_accounts())) end

function steps.page()
  local lines = {}
  for i, name in ipairs(next_names()) do
    lines[i] = name .. call('HGET', ACCOUNTS, name)
  end
  return table.concat(lines, '\n')
end

function steps.reset()
  local names = next_names()
  for _, name in ipairs(names) do
    local row = account(name)
    for i = 1, 3 do row[SPENT + i] = '0' end
    row.wiped = true
  end
  -- These charges are wiped, so a late settle must not take them back from later spending.
  for _, name in ipairs(call('ZRANGE', EXPIRED, 0, -1)) do
    local hold = load_hold(name)
    local length = #hold
    for i = length, STATE + 1, -1 do
      if rows[hold[i]] and rows[hold[i]].wiped then table.remove(hold, i) end
    end
    if #hold < length then save_hold(name, hold) end
  end
  return table.concat(names, '\n')
end

function steps.tidy()
  local count = tonumber(argument())
  return sweep(count, argument()) == count and 'more' or ''
end

-- A renewal comes first, so that after an outage it does not charge the holds that it is about to extend.
if ARGV[1] ~= 'renew' then
  for _, name in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now)) do change(name, 'expired', now) end
  save()
end
local result = steps[ARGV[1]]()
save()
return result
